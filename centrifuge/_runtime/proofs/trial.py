"""What a check is given: random inputs of its own, and a way to run a kernel between fences."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from centrifuge._runtime.private import pytree
from centrifuge._runtime.proofs.fences import Fences

T = TypeVar("T")


class StrayWrite(Exception):
    """A kernel wrote outside its buffers."""


class Trial:
    """Its numbers come from a generator of its own, so they are the same in each run, and no other one moves."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def randint(self, stop: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(stop, shape, generator=self._generator, device=self.device, dtype=dtype)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, device=self.device, dtype=dtype)

    def run(self, launch: Callable[..., T], *arguments: Any) -> T:
        """Calls `launch` on copies of the arguments. They, and all that it allocates, have NaN around them."""
        fences = Fences()
        arguments = pytree.tree_map_only(Tensor, fences.around, arguments)
        with fences:
            result = launch(*arguments)
        if fences.are_breached():
            raise StrayWrite
        return result


def relative_error(got: Tensor, want: Tensor) -> float:
    """NaN if `got` has any. An infinity must stand where `want` has it."""
    if got.shape != want.shape:
        return math.inf
    got = got.double()
    want = want.double()
    difference = torch.where(got == want, 0, got - want).norm()
    return float(difference / want.nan_to_num(0, 0, 0).norm())


def worst(errors: Iterable[float]) -> float:
    """`max`, but a NaN wins."""
    return max(errors, key=lambda error: math.inf if math.isnan(error) else error)
