"""One form of a kernel, with the check that it must pass."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from centrifuge._runtime.proofs.trial import Trial

TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def uses_tf32(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


@dataclass(frozen=True)
class Variant:
    """A subclass adds a field for each thing that its kernel is compiled for. Each is a number, a word or a tuple."""

    kernel: ClassVar[str]  # its name in warnings and files

    dtype: torch.dtype

    @property
    def head_size(self) -> int | None:
        """As `backends.declines` takes it."""
        return 0

    @property
    def computes_in(self) -> torch.dtype:
        return self.dtype

    def tolerance(self, backend: str, device: torch.device) -> float:
        """The relative error that rounding explains. TF32 has as many digits as fp16."""
        return TOLERANCE[torch.float16 if uses_tf32(device, self.dtype) else self.dtype]

    def error(self, backend: str, trial: Trial) -> float:
        """Runs the kernel through `trial.run`, and returns its worst relative error against the reference."""
        raise NotImplementedError

    def workload(self, backend: str, case: str, trial: Trial) -> Callable[[], object]:
        """A call to time, for a kernel with several candidates."""
        raise NotImplementedError

    def build(self, backend: str, device: torch.device) -> str:
        """Tells builds of a back end apart, where the versions of torch, Triton and Centrifuge do not."""
        return ""

    def fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"dtype": str(self.dtype).removeprefix("torch.")}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Inverse of `fields`, after a round trip through JSON."""
        values: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
        return cls(**values | {"dtype": getattr(torch, fields["dtype"])})

    def details(self) -> str:
        """Its fields after the dtype, such as "heads 32, kv_heads 8, capped"."""
        shown = {name: x for name, x in self.fields().items() if x and name != "dtype"}
        return ", ".join(name if x is True else f"{name} {x}" for name, x in shown.items())

    def __str__(self) -> str:
        return f"{self.kernel} ({', '.join(filter(None, (self.fields()['dtype'], self.details())))})"
