"""Builds and launches the decode kernel of csrc/cuda."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge.ops import _native
from centrifuge.ops._bof4_cpu import describe_linear
from centrifuge.reference._bof4 import Packed

SOURCES = Path(__file__).parent.parent / "csrc" / "cuda"
# The compute capabilities on which `make gpu-check` has shown this kernel to be right, and faster than Triton's.
_PROVEN: frozenset[tuple[int, int]] = frozenset()


def build(capability: tuple[int, int]) -> Path:
    flags = "-O3", "-std=c++17", "-Xcompiler=-fPIC", "-arch=sm_{}{}".format(*capability)
    return _native.compile_library(shlex.split(os.environ.get("CUDACXX") or "nvcc"), flags, SOURCES, "*.cu")


@functools.cache
def _load(device: torch.device) -> ctypes.CDLL | str:
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a GPU"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "the kernels need compute capability 8.0 or later"
    try:
        return ctypes.CDLL(str(build(capability)))
    except subprocess.CalledProcessError as error:
        return f"the CUDA kernel did not compile ({error.stderr.decode(errors='replace')[-400:].strip()})"
    except OSError as error:
        return f"the CUDA kernel could not be built or loaded ({error}): put nvcc on the PATH, or name it in CUDACXX"


def declines(device: torch.device, dtype: torch.dtype) -> str | None:
    if isinstance(library := _load(device), str):
        return library
    return None if dtype in (torch.bfloat16, torch.float16) else f"the CUDA kernel takes bf16 and fp16, not {dtype}"


def is_preferred(device: torch.device, dtype: torch.dtype) -> bool:
    proven = bool(_PROVEN) and device.type == "cuda" and torch.cuda.get_device_capability(device) in _PROVEN
    return proven and declines(device, dtype) is None


def aligned(x: Tensor, packed: Packed) -> tuple[Tensor, Packed]:
    """For loads of 16 bytes: x is padded to whole blocks, and a view that starts elsewhere is copied."""
    if padding := packed.codes.shape[1] * 2 * packed.codes.shape[2] - x.shape[-1]:
        x = F.pad(x, (0, padding))
    x, codes = (t.clone() if t.data_ptr() % 16 else t for t in (x, packed.codes))
    return x, packed._replace(codes=codes)


def linear(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    """For 1 to 16 rows of x, which is contiguous."""
    library, (x, packed) = _load(x.device), aligned(x, packed)
    assert not isinstance(library, str)
    problem, y = describe_linear(x, packed, bias)
    library.centrifuge_bof4_decode.restype = ctypes.c_char_p
    with torch.cuda.device_of(x):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if error := library.centrifuge_bof4_decode(ctypes.byref(problem), stream):
            raise RuntimeError(f"the CUDA kernel did not launch: {error.decode()}; use backend='triton'")
    return y
