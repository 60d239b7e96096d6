"""The stored form of a BOF4 layer, and its checks. docs/bof4-format.md describes it."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from centrifuge._bof4.levels import BLOCK_SIZES
from centrifuge._bof4.reference import Packed, from_bits

VERSION = 1
HEADER = "weight"  # under the dense weight's name, so that a loader that knows no BOF4 fails on its shape
NAMES = HEADER, *Packed._fields
DTYPES = torch.uint8, torch.uint8, torch.int32, torch.int32, torch.int32, torch.uint8
_KIND = operator.attrgetter("dtype", "shape", "device")


def shapes(rows: int, columns: int, block: int, outliers: int) -> tuple[tuple[int, ...], ...]:
    blocks = -(-columns // block)
    return (rows, blocks, block // 2), (rows, blocks, 2), (16,), (rows + 1,), (outliers,), (outliers, 2)


def header(rows: int, columns: int, block: int) -> Tensor:
    return torch.tensor([VERSION, rows, columns, block], dtype=torch.int32, device="cpu")


def check_version(version: object, name: str) -> None:
    if version != VERSION:
        raise ValueError(
            f"{name} has BOF4 format version {version}, and this release reads {VERSION}; upgrade Centrifuge"
        )


def damaged(name: str, fault: str) -> ValueError:
    return ValueError(f"{name} {fault}. The BOF4 weights are damaged: copy them again, or quantize the original anew.")


@functools.lru_cache(maxsize=2**16)
def _check_kinds(kinds: tuple[tuple[Any, ...], ...], columns: int, device: torch.device, prefix: str) -> None:
    shape, outliers = kinds[0][1], kinds[4][1].numel()
    rows, block = (shape[0], 2 * shape[2]) if len(shape) == 3 else (0, 0)
    if block not in BLOCK_SIZES:
        raise damaged(f"{prefix}codes", f"has the shape {list(shape)}")
    expected = zip(Packed._fields, DTYPES, shapes(rows, columns, block, outliers or 1), kinds, strict=True)
    for name, dtype, shape, kind in expected:
        if kind[:2] != (dtype, shape):
            raise damaged(prefix + name, f"must be {dtype} {list(shape)}, and is {kind[0]} {list(kind[1])}")
        if kind[2] != device:
            raise RuntimeError(f"{prefix}{name} is on {kind[2]}, and the input on {device}; move them to one device")


def check_layout(packed: Packed, columns: int, device: torch.device, prefix: str = "a BOF4Linear's ") -> None:
    """All that the kernels need so as to stay within bounds. It reads no values."""
    _check_kinds(tuple(map(_KIND, packed)), columns, device, prefix)
    if not all(map(Tensor.is_contiguous, packed)):
        raise damaged(f"{prefix}tensors", "must be contiguous")


def read(tensors: Mapping[str, Tensor], prefix: str, rows: int, columns: int) -> Packed:
    """A layer's tensors, once all of them are known to be sound."""
    first = tensors.get(prefix + HEADER)
    if first is not None and first.is_floating_point() and first.dim() == 2:
        raise ValueError(f"{prefix}{HEADER} is not quantized; load it into the dense model, and then quantize that")
    if first is not None and first.dim() == 1 and len(first):
        check_version(int(first[0]), prefix + HEADER)
    for name in NAMES:
        if prefix + name not in tensors:
            raise damaged(prefix + name, "is missing")
    packed = Packed(*(tensors[prefix + name].contiguous() for name in Packed._fields))
    stated = tensors[prefix + HEADER].flatten()[:5].tolist()
    if len(stated) != 4 or stated[1:3] != [rows, columns] or stated[3] not in BLOCK_SIZES:
        raise damaged(prefix + HEADER, f"holds {stated}, which is no header of a layer of {[rows, columns]}")
    if packed.codes.shape != (expected := shapes(rows, columns, stated[3], 1)[0]):
        raise damaged(f"{prefix}codes", f"must be {list(expected)}, and is {list(packed.codes.shape)}")
    check_layout(packed, columns, packed.codes.device, prefix)

    levels, starts = packed.levels.view(torch.float32), packed.outlier_starts.long()
    if not ((levels.diff() > 0).all() and levels.abs().max() <= 1):
        raise damaged(f"{prefix}levels", "must rise, from -1 at the least to 1 at the most")
    for name in ("scales", "outlier_values"):
        if not from_bits(getattr(packed, name)).isfinite().all():
            raise damaged(prefix + name, "has NaN or infinite values")
    if starts[0] or (starts.diff() < 0).any() or max(int(starts[-1]), 1) != len(packed.outlier_columns):
        raise damaged(f"{prefix}outlier_starts", "must rise from 0 to the number of outliers")
    column = packed.outlier_columns[: int(starts[-1])]
    place = torch.repeat_interleave(starts.diff()) * columns + column
    if ((packed.outlier_columns < 0) | (packed.outlier_columns >= columns)).any() or (place.diff() <= 0).any():
        raise damaged(f"{prefix}outlier_columns", f"must rise within each row, and stay below {columns}")
    row = place // columns
    codes = packed.codes.flatten(1)[row, column // 2] >> (column % 2 * 4) & 15
    if levels[codes.long()].any():
        raise damaged(f"{prefix}codes", "must name the level 0 at each outlier")
    return packed
