"""Builds and launches the decode kernel of csrc/bof4."""

import ctypes
import functools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._bof4 import on_cpu
from centrifuge._bof4.reference import Packed
from centrifuge._runtime import native, private
from centrifuge.kernels import _tuning


def build(capability: tuple[int, int]) -> Path:
    flags = "-O3", "-std=c++17", "-Xcompiler=-fPIC", "-arch=sm_{}{}".format(*capability)
    return native.compile_library(shlex.split(os.environ.get("CUDACXX") or "nvcc"), flags, "*.cu")


@functools.cache
def _load(device: torch.device) -> ctypes.CDLL | str:
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a GPU"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "the kernels need compute capability 8.0 or later"
    library = native.opened(lambda: build(capability), "the CUDA kernel", "put nvcc on the PATH, or name it in CUDACXX")
    if not isinstance(library, str):
        library.centrifuge_bof4_decode.restype = ctypes.c_char_p
    return library


def declines(device: torch.device, dtype: torch.dtype) -> str | None:
    if isinstance(library := _load(device), str):
        return library
    return None if dtype in (torch.bfloat16, torch.float16) else f"the CUDA kernel takes bf16 and fp16, not {dtype}"


def is_preferred(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether "auto" takes the CUDA kernel: only on a GPU whose tuning table found it right, and faster than
    Triton's.
    """
    return _tuning.setting(device, "bof4.cuda", False) and declines(device, dtype) is None


class Product(on_cpu.Product):
    """The CUDA product for 1 to 16 rows of x.

    It loads 16 bytes at a time, so x is padded to whole blocks, and aligned.
    """

    def __init__(self, packed: Packed, columns: int, dtype: torch.dtype) -> None:
        self._padding = packed.codes.shape[1] * 2 * packed.codes.shape[2] - columns
        self._codes = packed.codes.clone() if packed.codes.data_ptr() % 16 else None
        super().__init__(
            packed if self._codes is None else packed._replace(codes=self._codes), columns + self._padding, dtype
        )

    def launch(self, problem: bytes, x: Tensor) -> None:
        library = _load(x.device)
        assert not isinstance(library, str)
        with torch.cuda.device_of(x):
            stream = ctypes.c_void_p(private.raw_stream(x.get_device()))
            if error := library.centrifuge_bof4_decode(problem, stream):
                raise RuntimeError(f"the CUDA kernel did not launch: {error.decode()}; use backend='triton'")

    def __call__(self, x: Tensor, packed: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        if self._codes is not None:
            self._codes.copy_(packed[0])
        if len(packed) == len(Packed._fields):
            x = (x * packed[-1].view(torch.bfloat16)[0, :, 0]).to(x.dtype)
        x = F.pad(x, (0, self._padding)) if self._padding else x.clone() if x.data_ptr() % 16 else x
        problem, y = self.describe(x, bias)
        self.launch(problem, x)
        return y
