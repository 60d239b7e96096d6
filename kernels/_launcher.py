"""Launches a compiled Triton kernel without working out, each time, which variant it needs."""

import enum
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

_DTYPE_AND_DEVICE = operator.attrgetter("dtype", "device")


class Tiling(NamedTuple):
    ROWS: int  # that a program owns
    STEP: int  # that it streams over at a time
    num_warps: int
    num_stages: int


class Launcher:
    """A kernel whose parameters are pointers, then numbers, then constants, with those constants fixed.

    No integer may be specialized, so only the pointers tell variants apart. A binary is kept for each combination of
    their dtypes and devices. Pointers that are not aligned take Triton's own way.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self.kernel, self.options = kernel, options
        self._constants = [options[name] for name in kernel.arg_names if name in options]
        self._compiled: dict[Hashable, Any] = {}
        for p in getattr(kernel, "params", ()):  # the interpreter's kernels have none
            assert p.do_not_specialize or "int" not in p.annotation, f"{p.name} of {kernel} is specialized"

    def __call__(self, programs: int, tensors: Sequence[Tensor], *numbers: float) -> None:
        first, pointers = tensors[0], list(map(Tensor.data_ptr, tensors))
        aligned, device = not functools.reduce(operator.or_, pointers) % 16, first.get_device()
        key = tuple(map(_DTYPE_AND_DEVICE, tensors))
        compiled = self._compiled.get(key) if aligned else None
        if compiled is not None and device == (driver := triton.runtime.driver.active).get_current_device():
            compiled[programs, 1, 1](*pointers, *numbers, *self._constants, stream=driver.get_current_stream(device))
            return
        if len(devices := {device for _, device in key}) > 1:
            raise RuntimeError(f"A kernel's tensors must be on one device; got {', '.join(sorted(map(str, devices)))}")
        with torch.cuda.device_of(first):
            compiled = self.kernel[(programs,)](*tensors, *numbers, **self.options)
        if aligned:
            self._compiled[key] = compiled


_launchers: dict[Hashable, Launcher] = {}


def launcher(kernel: Any, **options: Any) -> Launcher:
    if (key := (id(kernel), *options.items())) not in _launchers:  # a kernel's own hash takes a lock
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


class Family(enum.Enum):
    """GPUs that take the same tiles."""

    HOPPER = enum.auto()  # wgmma, which needs 64 rows for every four warps, and 227 KiB of shared memory
    BLACKWELL = enum.auto()  # of data centres: as much shared memory, and the sums lie in 512 columns of tensor memory
    OTHER = enum.auto()  # mma, and as little as the 99 KiB of sm_86, sm_89 and sm_120


@functools.cache
def family(device: torch.device) -> Family:
    if triton.knobs.runtime.interpret:
        return Family.HOPPER
    with torch.cuda.device(device if device.type == "cuda" else -1):
        major = triton.runtime.driver.active.get_current_target().arch // 10
    return {9: Family.HOPPER, 10: Family.BLACKWELL, 11: Family.BLACKWELL}.get(major, Family.OTHER)
