"""Launches the BOF4 kernels of csrc/cpu. Arguments are as in `reference._bof4`."""

from __future__ import annotations

import ctypes
import functools

import torch
from torch import Tensor

from centrifuge.ops import _cpu
from centrifuge.reference._bof4 import Method, Packed, largest


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Matrix(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int64, "rows columns blocks block outliers") + _fields(
        ctypes.c_void_p, " ".join(Packed._fields)
    )


class _Linear(ctypes.Structure):
    _fields_ = (("w", _Matrix), *_fields(ctypes.c_int64, "count dtype"), *_fields(ctypes.c_void_p, "x bias y scratch"))


class _Quantizing(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "rows columns blocks block dtype keeps_sign absolute factor_count"),
        *_fields(ctypes.c_float, "threshold last_threshold largest"),
        *_fields(ctypes.c_void_p, "weight importance levels factors codes scales outliers"),
    )


def _matrix(packed: Packed, columns: int) -> _Matrix:
    rows, blocks, half = packed.codes.shape
    return _Matrix(rows, columns, blocks, 2 * half, packed.outlier_columns.shape[0], *map(Tensor.data_ptr, packed))


@functools.cache
def gemm_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without instructions for 16-bit products, PyTorch's fp32 GEMM is several times faster than its others."""
    features = torch.cpu.get_capabilities()
    native = features.get("avx512_bf16" if dtype == torch.bfloat16 else "amx_fp16")
    return dtype if native or features["architecture"] != "x86_64" else torch.float32


def describe_linear(x: Tensor, packed: Packed, bias: Tensor | None) -> tuple[_Linear, Tensor]:
    """The problem, which csrc/cuda takes too, and its output. x and bias are contiguous, and of one dtype."""
    *leading, columns = x.shape
    w = _matrix(packed, columns)
    y = x.new_empty(*leading, w.rows)
    pointers = x.data_ptr(), None if bias is None else bias.data_ptr(), y.data_ptr()
    return _Linear(w, x.numel() // columns, _cpu.DTYPES.index(x.dtype), *pointers), y


def linear(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    problem, y = describe_linear(x, packed, bias)
    if _cpu.library().centrifuge_bof4_linear(ctypes.byref(problem), _cpu.best_isa(x.dtype), torch.get_num_threads()):
        raise MemoryError("no memory is left for the BOF4 kernel's copy of its input")
    return y


def dequantize(packed: Packed, first: int, out: Tensor) -> None:
    """Fills `out`, which is contiguous, with the rows from `first` on."""
    rows = ctypes.c_int64(first), ctypes.c_int64(first + len(out))
    _cpu.library().centrifuge_bof4_dequantize(
        *(ctypes.byref(_matrix(packed, out.shape[1])), *rows, ctypes.c_void_p(out.data_ptr())),
        *(_cpu.DTYPES.index(out.dtype), _cpu.best_isa(), torch.get_num_threads()),
    )


def quantize(weight: Tensor, importance: Tensor, method: Method, out: tuple[Tensor, Tensor, Tensor]) -> None:
    (rows, columns), block = weight.shape, method.block
    tables = [importance.new_tensor(x) for x in (method.levels, method.factors)]
    problem = _Quantizing(
        *(rows, columns, out[0].shape[1], block, _cpu.DTYPES.index(weight.dtype)),
        *(method.signed, method.absolute, len(method.factors)),
        *(method.threshold(block), method.threshold(columns % block or block), largest(weight.dtype)),
        *(x.data_ptr() for x in (weight, importance, *tables, *out)),
    )
    _cpu.library().centrifuge_bof4_quantize(ctypes.byref(problem), _cpu.best_isa(), torch.get_num_threads())
