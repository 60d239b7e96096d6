"""Launches a compiled Triton kernel without working out, each time, which variant it needs."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Tiling(NamedTuple):
    ROWS: int  # that a program owns
    STEP: int  # that it streams over at a time
    num_warps: int
    num_stages: int


class Launcher:
    """One variant of a kernel whose parameters are pointers, then numbers, then constants.

    The caller keeps each pointer's dtype the same from call to call. No integer may be specialized, so all that is
    left to tell variants apart is alignment: pointers that are not aligned take Triton's own way.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self.kernel, self.options = kernel, options
        self._constants = [options[name] for name in kernel.arg_names if name in options]
        self._compiled: dict[int, Any] = {}
        for p in getattr(kernel, "params", ()):  # the interpreter's kernels have none
            assert p.do_not_specialize or "int" not in p.annotation, f"{p.name} of {kernel} is specialized"

    def __call__(self, programs: int, tensors: Sequence[Tensor], *numbers: float) -> None:
        first, pointers = tensors[0], list(map(Tensor.data_ptr, tensors))
        aligned, device = not functools.reduce(operator.or_, pointers) % 16, first.get_device()
        compiled = self._compiled.get(device) if aligned else None
        if compiled is not None and device == (driver := triton.runtime.driver.active).get_current_device():
            compiled[programs, 1, 1](*pointers, *numbers, *self._constants, stream=driver.get_current_stream(device))
            return
        with torch.cuda.device_of(first):
            compiled = self.kernel[(programs,)](*tensors, *numbers, **self.options)
        if aligned:
            self._compiled[device] = compiled


_launchers: dict[Hashable, Launcher] = {}


def launcher(kernel: Any, dtype: torch.dtype, **options: Any) -> Launcher:
    """For a kernel whose pointers' dtypes all follow from `dtype` and the options."""
    if (key := (id(kernel), dtype, *options.items())) not in _launchers:  # a kernel's own hash takes a lock
        _launchers[key] = Launcher(kernel, **options)
    return _launchers[key]


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` takes microseconds on the host."""
    return -(-a // b)


def power_of_2(n: int, least: int = 1) -> int:
    return max(least, 1 << (n - 1).bit_length())


def dot_precision(dtype: torch.dtype) -> str:
    """Products of fp32 inputs use the tensor cores where PyTorch's own do. 16-bit inputs ignore this."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@functools.cache
def is_hopper(device: torch.device) -> bool:
    if triton.knobs.runtime.interpret:
        return True
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return bool(triton.runtime.driver.active.get_current_target().arch == 90)
