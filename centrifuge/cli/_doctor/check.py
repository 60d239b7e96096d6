"""One line of `centrifuge doctor`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from centrifuge._runtime import backends
from centrifuge._runtime.proofs.verdicts import Verdict

_COLUMNS = "{:<20}{:<10}{:<18}{:<17}{}"
HEADING = _COLUMNS.format("kernel", "dtype", "back end", "check", "variant")


class Check(NamedTuple):
    name: str
    dtype: torch.dtype
    backend: str
    details: str
    verdict: Callable[[], Verdict]

    def run(self) -> bool:
        """Prints its line, and says whether it passed."""
        failure, error = self.verdict()
        dtype = str(self.dtype).removeprefix("torch.")
        outcome = "FAILED" if failure else f"ok, error {error:.0e}"
        print(_COLUMNS.format(self.name, dtype, backends.title(self.backend), outcome, self.details), flush=True)
        if failure:
            print(f"    It {failure}.", flush=True)
        return failure is None
