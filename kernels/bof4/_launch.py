"""Launches the BOF4 kernels. None of it waits for the device. Arguments are as in `reference._bof4`."""

from __future__ import annotations

from typing import Any

import torch
import triton
from torch import Tensor

from centrifuge.kernels.bof4 import _multiply, _quantize
from centrifuge.reference._bof4 import Method, Packed, largest


def _matrix(packed: Packed, columns: int) -> tuple[tuple[Any, ...], dict[str, int]]:
    outliers = packed.outlier_starts, packed.outlier_columns, packed.outlier_values.view(torch.int16)
    tensors = packed.codes.view(torch.int32), packed.scales.view(torch.int16), packed.levels.view(torch.float32)
    sizes = {"COLUMNS": columns, "BLOCKS": packed.codes.shape[1], "BLOCK": 2 * packed.codes.shape[2]}
    return (*tensors, (*outliers, len(packed.outlier_columns))), sizes


def _tiling(count: int, dtype: torch.dtype) -> dict[str, int]:
    """Few rows of weights a program, so that a layer of 4,096 rows fills the GPU."""
    if count == 1:
        return {"COUNT": 1, "ROWS": 4, "WORDS": 128, "num_warps": 4, "num_stages": 1}
    if dtype == torch.float32:
        return {"COUNT": 16, "ROWS": 16, "WORDS": 4, "num_warps": 4, "num_stages": 1}
    return {"COUNT": 16 if count <= 16 else 32, "ROWS": 32, "WORDS": 32, "num_warps": 4, "num_stages": 3}


def linear(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    """x and bias are contiguous, and of one dtype."""
    rows, count, (matrix, sizes) = len(packed.codes), x.numel() // x.shape[-1], _matrix(packed, x.shape[-1])
    y, tiling = x.new_empty(*x.shape[:-1], rows), _tiling(count, x.dtype)
    programs = triton.cdiv(rows, tiling["ROWS"]) * triton.cdiv(count, tiling["COUNT"])
    with torch.cuda.device_of(x):
        _multiply.multiply[(programs,)](x, y, bias, *matrix, rows, count, **sizes, **tiling)
    return y


def dequantize(packed: Packed, out: Tensor) -> None:
    matrix, sizes = _matrix(packed, out.shape[1])
    with torch.cuda.device_of(out):
        _multiply.dequantize[(len(out),)](out, *matrix, **sizes, WORDS=256)


def quantize(weight: Tensor, importance: Tensor, method: Method, out: tuple[Tensor, Tensor, Tensor]) -> None:
    (codes, scales, outliers), (rows, columns), block = out, weight.shape, method.block
    tables = [importance.new_tensor(x) for x in (method.levels, method.factors or (1.0,))]
    together = (16384 if triton.knobs.runtime.interpret else 1024) // block  # the interpreter pays by the op
    with torch.cuda.device_of(weight):
        _quantize.quantize[(triton.cdiv(rows * codes.shape[1], together),)](
            *(weight, importance, *tables, codes, scales.view(torch.int16), outliers.view(torch.uint8), rows, columns),
            *(method.threshold(block), method.threshold(columns % block or block), largest(weight.dtype)),
            **{"FACTORS": len(method.factors), "SIGNED": method.signed, "ABSOLUTE": method.absolute},
            **{"BLOCK": block, "TOGETHER": together},
        )
