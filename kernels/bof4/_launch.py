"""Launches the BOF4 kernels. None of it waits for the device. Arguments are as in centrifuge/_bof4/reference.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import triton
from torch import Tensor

from centrifuge.kernels import _tuning
from centrifuge.kernels._launcher import Launcher, ceil_div, dot_precision, launcher, power_of_2
from centrifuge.kernels.bof4 import _grouped, _multiply, _quantize

# Read by their fields, which centrifuge/_bof4/reference.py defines.
Method: TypeAlias = Any
Packed: TypeAlias = Any

_FEW = 8  # rows of input for each expert, on average, up to which the kernel for decoding serves them
_MANY_ROWS = 8192  # with four warps for every 16, they give each multiprocessor of an H100 some 16 warps


def _sizes(packed: Packed, columns: int) -> dict[str, int]:
    """The kernels read the bytes of the first two as wider numbers."""
    if packed.codes.data_ptr() % 4 or any(x.data_ptr() % 2 for x in packed.tensors()):
        raise ValueError("The BOF4 tensors begin at odd addresses in a shared buffer; clone them.")
    blocks = {"BLOCKS": packed.codes.shape[1], "BLOCK": 2 * packed.codes.shape[2]}
    return {"COLUMNS": columns, **blocks, "SCALED": packed.column_scales is not None}


def _pointers(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The kernel's pointers. With no column scales, the outliers' values stand in, unread."""
    return *tensors[:6], tensors[-1]


def parts(count: int, rows: int, device: torch.device) -> int:
    """The warps that share 16 rows of weights, for `count` rows of input at a time."""
    few = rows < _MANY_ROWS
    return _tuning.setting(device, f"bof4.{count}.{'few' if few else 'many'}", 8 if few else 4)


class Product:
    """x W^T + bias for one matrix, in one dtype. x and bias are contiguous."""

    def __init__(self, packed: Packed, columns: int, dtype: torch.dtype) -> None:
        self._rows, self._columns, self._outliers = len(packed.codes), columns, len(packed.outlier_columns)
        self._group = self._rows // packed.groups
        self._wide = dtype == torch.float32
        self._sizes, self._launchers = _sizes(packed, columns), dict[tuple[int, bool, str], Launcher]()

    def _launcher(self, x: Tensor, together: int, biased: bool, precision: str) -> Launcher:
        warps = min(parts(together, self._rows, x.device), power_of_2(ceil_div(self._columns, 256), 4))
        options = {"COUNT": together, "PARTS": warps, "BIASED": biased, "EXPERTS": 0, "PRECISION": precision}
        return launcher(_multiply.multiply, **self._sizes, **options, num_warps=warps, num_stages=1)

    def __call__(self, x: Tensor, packed: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        count, y = x.numel() // self._columns, x.new_empty((*x.shape[:-1], self._rows))
        together = 8 if count <= 8 or self._wide else 16 if count <= 16 else 32
        key = together, bias is not None, dot_precision(x.dtype) if self._wide else "ieee"
        if (launch := self._launchers.get(key)) is None:
            launch = self._launchers[key] = self._launcher(x, *key)
        programs = ceil_div(self._rows, 16) * ceil_div(count, together)
        launch(
            programs,
            (x, y, y if bias is None else bias, *_pointers(packed)),
            self._outliers,
            self._rows,
            count,
            self._group,
        )
        return y


def grouped(x: Tensor, packed: Packed, ends: Tensor, columns: int, transposed: bool) -> Tensor:
    """Each expert's share of x, times its matrix's transpose; or if `transposed`, as for a gradient, times the matrix.

    The grid has the most tiles that the shares can need, so their sizes stay on the device.
    """
    (count, _), experts = x.shape, len(ends)
    rows = len(packed.codes) // experts
    options: dict[str, Any] = {**_sizes(packed, columns), "PRECISION": dot_precision(x.dtype)}
    y = x.new_zeros(count, columns if transposed else rows)
    tensors, entries = (x, y, ends, *_pointers(packed.tensors())), len(packed.outlier_columns)
    if transposed or count > _FEW * experts:
        options |= {"ROWS": rows, "EXPERTS": experts, "TRANSPOSED": transposed, "COUNT": 64, "TILE": 64}
        launch = launcher(_grouped.multiply_shares, **options, num_warps=4, num_stages=1)
        launch(min(count, experts + count // 64) * ceil_div(y.shape[1], 64), tensors, entries, count)
    else:
        warps = min(parts(8, rows * min(count, experts), x.device), power_of_2(ceil_div(columns, 256), 4))
        options |= {"COUNT": 8, "PARTS": warps, "BIASED": False, "EXPERTS": experts}
        launch = launcher(_multiply.multiply, **options, num_warps=warps, num_stages=1)
        launch(min(count, experts + count // 8) * ceil_div(rows, 16), tensors, entries, rows, count, rows)
    return y


def dequantize(packed: Packed, out: Tensor) -> None:
    launch = launcher(_multiply.dequantize, **_sizes(packed, out.shape[1]), WORDS=256)
    launch(len(out), (out, *_pointers(packed.tensors())), len(packed.outlier_columns), len(out) // packed.groups)


def quantize(weight: Tensor, importance: Tensor, method: Method, out: tuple[Tensor, Tensor, Tensor]) -> None:
    (codes, scales, outliers), (rows, columns), block = out, weight.shape, method.block
    tables = [importance.new_tensor(x) for x in (method.levels, method.factors or (1.0,))]
    together = (16384 if triton.knobs.runtime.interpret else 1024) // block  # the interpreter pays by the op
    with torch.cuda.device_of(weight):
        _quantize.quantize[(triton.cdiv(rows * codes.shape[1], together),)](
            *(weight, importance, *tables, codes, scales.view(torch.int16), outliers.view(torch.uint8), rows, columns),
            *method.limits(weight),
            **{"FACTORS": len(method.factors), "SIGNED": method.signed, "ABSOLUTE": method.absolute},
            **{"BLOCK": block, "TOGETHER": together},
        )
