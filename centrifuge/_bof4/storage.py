"""The stored form of a BOF4 layer, and its checks. docs/formats.md describes it."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from centrifuge._bof4.levels import BLOCK_SIZES
from centrifuge._bof4.reference import Packed, from_bits

VERSION, _READABLE = 2, (1, 2)
HEADER = "weight"  # under the dense weight's name, so that a loader that knows no BOF4 fails on its shape
NAMES = HEADER, *Packed._fields
DTYPES = torch.uint8, torch.uint8, torch.int32, torch.int32, torch.int32, torch.uint8, torch.uint8
_KIND = operator.attrgetter("dtype", "shape", "device")


def shapes(rows: int, columns: int, block: int, outliers: int, groups: int = 0) -> tuple[tuple[int, ...], ...]:
    """The shapes of a layer's tensors. With no `groups`, there are no column scales."""
    blocks, last = -(-columns // block), [(int(groups), columns, 2)] if groups else []
    return (rows, blocks, block // 2), (rows, blocks, 2), (16,), (rows + 1,), (outliers,), (outliers, 2), *last


def empty(rows: int, columns: int, block: int, outliers: int, groups: int = 0) -> Packed:
    kinds = zip(shapes(rows, columns, block, outliers, groups), DTYPES, strict=False)
    return Packed(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds))


def header(packed: Packed, columns: int, experts: int = 0) -> Tensor:
    """A linear with no column scales has the short one: a stored state_dict must find its own shapes again."""
    rows, block, is_scaled = packed.codes.shape[0], 2 * packed.codes.shape[2], packed.column_scales is not None
    numbers = [2, rows, columns, block, experts, is_scaled] if experts or is_scaled else [1, rows, columns, block]
    return torch.tensor(numbers, dtype=torch.int32, device="cpu")


def names_of(header: Tensor) -> tuple[str, ...]:
    """The names of the tensors that go with this header, and its own."""
    return NAMES if header.shape == (6,) and header[5] else NAMES[:-1]


def check_version(version: object, name: str) -> None:
    if version not in _READABLE:
        raise ValueError(
            f"{name} has BOF4 format version {version}, and this release reads up to {VERSION}; upgrade Centrifuge"
        )


def damaged(name: str, fault: str) -> ValueError:
    return ValueError(f"{name} {fault}. The BOF4 weights are damaged: copy them again, or quantize the original anew.")


@functools.lru_cache(maxsize=2**16)
def _check_kinds(kinds: tuple[tuple[Any, ...], ...], columns: int, device: torch.device, prefix: str) -> None:
    shape, outliers = kinds[0][1], kinds[4][1].numel()
    rows, block = (shape[0], 2 * shape[2]) if len(shape) == 3 else (0, 0)
    if block not in BLOCK_SIZES:
        raise damaged(f"{prefix}codes", f"has the shape {list(shape)}")
    groups = math.gcd(rows, *kinds[6][1][:1]) if len(kinds) > 6 else 0
    expected = zip(Packed._fields, DTYPES, shapes(rows, columns, block, outliers or 1, groups), kinds, strict=False)
    for name, dtype, shape, kind in expected:
        if kind[:2] != (dtype, shape):
            raise damaged(prefix + name, f"must be {dtype} {list(shape)}, and is {kind[0]} {list(kind[1])}")
        if kind[2] != device:
            raise RuntimeError(f"{prefix}{name} is on {kind[2]}, and the input on {device}; move them to one device")


def check_layout(packed: Packed, columns: int, device: torch.device, prefix: str = "a BOF4Linear's ") -> None:
    """All that the kernels need so as to stay within bounds. It reads no values."""
    _check_kinds(tuple(map(_KIND, packed.tensors())), columns, device, prefix)
    if not all(map(Tensor.is_contiguous, packed.tensors())):
        raise damaged(f"{prefix}tensors", "must be contiguous")


def key_of(prefix: str, name: str) -> str:
    """A stack's prefix is its dense weight's name and "_", as a module holds several."""
    return prefix[:-1] if name == HEADER and prefix.endswith("_") else prefix + name


def read(tensors: Mapping[str, Tensor], prefix: str, rows: int, columns: int, experts: int = 0) -> Packed:
    """A layer's tensors, once all of them are known to be sound. `rows` counts those of all experts."""
    if (first := tensors.get(own := key_of(prefix, HEADER))) is None:
        raise damaged(own, "is missing")
    if first.is_floating_point() and first.dim() >= 2:
        raise ValueError(f"{own} is not quantized; load it into the dense model, and then quantize that")
    if stated := first.flatten()[:7].tolist():
        check_version(stated[0], own)
    for name in (names := names_of(first)[1:]):
        if prefix + name not in tensors:
            raise damaged(prefix + name, "is missing")
    packed = Packed(*(tensors[prefix + name].contiguous() for name in names))
    wanted = ([], [0], [experts])[2 if experts else len(stated) > 4]
    fits = stated and len(stated) == 2 + 2 * stated[0] and stated[1:3] == [rows, columns] and stated[4:5] == wanted
    if not fits or stated[3] not in BLOCK_SIZES or (prefix + NAMES[-1] in tensors) != (NAMES[-1] in names):
        raise damaged(own, f"holds {stated}, which is no header of a layer of {[rows, columns]} with these tensors")
    if packed.codes.shape != (expected := shapes(rows, columns, stated[3], 1)[0]):
        raise damaged(f"{prefix}codes", f"must be {list(expected)}, and is {list(packed.codes.shape)}")
    check_layout(packed, columns, packed.codes.device, prefix)
    if (factors := packed.column_scales) is not None and (
        len(factors) != (experts or 1) or not ((from_bits(factors) > 0) & (from_bits(factors) <= 1)).all()
    ):
        raise damaged(f"{prefix}column_scales", "must lie above 0 and at most at 1, with a row for each matrix")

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
