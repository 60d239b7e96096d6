"""Launches the BOF4 kernels of csrc/bof4. Arguments are as in `reference`."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from centrifuge._bof4.reference import Method, Packed
from centrifuge._runtime import native

_NO_MEMORY = "no memory is left for the BOF4 kernel's copy of its input"
_CALL = struct.Struct("qqPPPP").pack
_Matrix = native.structure("rows columns blocks block outliers", pointers=" ".join(Packed._fields))
_Quantizing = native.structure(
    "rows columns blocks block dtype keeps_sign absolute factor_count",
    "threshold last_threshold largest",
    "weight importance levels factors codes scales outliers",
)


def _matrix(packed: Packed, columns: int) -> Any:
    rows, blocks, half = packed.codes.shape
    return _Matrix(
        rows, columns, blocks, 2 * half, packed.outlier_columns.shape[0], *map(Tensor.data_ptr, packed.tensors())
    )


@functools.cache
def gemm_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for the dense GEMM.

    Without instructions for 16-bit products, PyTorch's fp32 GEMM is several times faster than its others.
    """
    features = torch.cpu.get_capabilities()
    native = features.get("avx512_bf16" if dtype == torch.bfloat16 else "amx_fp16")
    return dtype if native or features["architecture"] != "x86_64" else torch.float32


def way(dtype: torch.dtype, int8: bool) -> int:
    """An index into `kWays` of csrc/bof4/bof4.cpp: the instruction sets, then AVX2's integers of 16 and 8 bits."""
    isa = native.best_isa(dtype)
    return 5 if int8 else 4 if isa == 1 and dtype == torch.bfloat16 else isa


class Product:
    """x W^T + bias for one matrix, in one dtype. It holds the matrix's addresses, and none of its memory."""

    def __init__(self, packed: Packed, columns: int, dtype: torch.dtype, int8: bool = False) -> None:
        self._int8 = int8
        self._matrix, self._rows, self._columns = bytes(_matrix(packed, columns)), len(packed.codes), columns
        self._dtype = native.DTYPES.index(dtype)

    def describe(self, x: Tensor, bias: Tensor | None) -> tuple[bytes, Tensor]:
        """The `Linear` of csrc/bof4/problem.h, and its output. x and bias are contiguous."""
        y, start = x.new_empty((*x.shape[:-1], self._rows)), 0 if bias is None else bias.data_ptr()
        return self._matrix + _CALL(x.numel() // self._columns, self._dtype, x.data_ptr(), start, y.data_ptr(), 0), y

    def __call__(self, x: Tensor, packed: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        problem, y = self.describe(x, bias)
        if native.library().centrifuge_bof4_linear(problem, way(x.dtype, self._int8), torch.get_num_threads()):
            raise MemoryError(_NO_MEMORY)
        return y


def grouped(x: Tensor, packed: Packed, ends: Tensor, int8: bool) -> Tensor:
    """x and `ends`, which is int32, are contiguous."""
    y = x.new_empty(len(x), len(packed.codes) // len(ends))
    call = _CALL(len(x), native.DTYPES.index(x.dtype), x.data_ptr(), 0, y.data_ptr(), 0)
    arguments = ctypes.c_void_p(ends.data_ptr()), len(ends), way(x.dtype, int8), torch.get_num_threads()
    if native.library().centrifuge_bof4_grouped(bytes(_matrix(packed, x.shape[1])) + call, *arguments):
        raise MemoryError(_NO_MEMORY)
    return y


def dequantize(packed: Packed, first: int, out: Tensor) -> None:
    """Fills `out`, which is contiguous, with the rows from `first` on."""
    rows = map(ctypes.c_int64, (first, first + len(out), len(packed.codes) // packed.groups))
    native.library().centrifuge_bof4_dequantize(
        *(ctypes.byref(_matrix(packed, out.shape[1])), *rows, ctypes.c_void_p(out.data_ptr())),
        *(native.DTYPES.index(out.dtype), native.best_isa(), torch.get_num_threads()),
    )


def quantize(weight: Tensor, importance: Tensor, method: Method, out: tuple[Tensor, Tensor, Tensor]) -> None:
    (rows, columns), block = weight.shape, method.block
    tables = [importance.new_tensor(x) for x in (method.levels, method.factors)]
    problem = _Quantizing(
        *(rows, columns, out[0].shape[1], block, native.DTYPES.index(weight.dtype)),
        *(method.signed, method.absolute, len(method.factors)),
        *method.limits(weight),
        *(x.data_ptr() for x in (weight, importance, *tables, *out)),
    )
    native.library().centrifuge_bof4_quantize(ctypes.byref(problem), native.best_isa(), torch.get_num_threads())
