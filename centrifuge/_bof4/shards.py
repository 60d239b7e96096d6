"""Cuts and joins BOF4 matrices without quantizing again, for fused layers and tensor parallelism."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._bof4.reference import Packed


def _assemble(
    codes: Tensor, scales: Tensor, levels: Tensor, counts: Tensor, places: Tensor, values: Tensor, factors: Any
) -> Packed:
    """`counts` has the outliers of each row, and `factors` is the column scales."""
    if not len(places):
        places, values = places.new_zeros(1), values.new_zeros(1, 2)
    starts, factors = F.pad(counts.cumsum(0), (1, 0)).int(), None if factors is None else factors.contiguous()
    return Packed(codes.contiguous(), scales.contiguous(), levels, starts, places, values, factors)


def part(packed: Packed, index: int, count: int) -> Packed:
    """A view of one of `count` matrices of a stack. It shares all outliers, and so is no matrix to store or cut."""
    size, factors = len(packed.codes) // count, packed.column_scales
    own = slice(index * size, (index + 1) * size)
    return packed._replace(
        codes=packed.codes[own],
        scales=packed.scales[own],
        outlier_starts=packed.outlier_starts[own.start : own.stop + 1],
        column_scales=None if factors is None else factors[index : index + 1],
    )


def _outliers(packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """The outliers' counts by row, their columns and their values, without a spare entry."""
    total = int(packed.outlier_starts[-1])
    return packed.outlier_starts.diff().long(), packed.outlier_columns[:total], packed.outlier_values[:total]


def rows(packed: Packed, chosen: Tensor) -> Packed:
    """The chosen rows, as a matrix of their own. Of a stack, choose equally many from each matrix."""
    counts, places, values = _outliers(packed)
    counts = counts[chosen]
    shifts = (packed.outlier_starts[chosen] - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    entries = torch.arange(len(shifts), device=shifts.device) + shifts
    outliers = counts, places[entries], values[entries]
    return _assemble(packed.codes[chosen], packed.scales[chosen], packed.levels, *outliers, packed.column_scales)


def columns(packed: Packed, start: int, stop: int) -> tuple[Packed, int]:
    """Blocks stay whole, so this also returns how many columns before `start` came along."""
    block, (counts, places, values) = 2 * packed.codes.shape[2], _outliers(packed)
    blocks, lead, inside = slice(start // block, -(-stop // block)), start % block, (places >= start) & (places < stop)
    counts = torch.bincount(torch.repeat_interleave(counts)[inside], minlength=len(counts))
    outliers = counts, places[inside] - (start - lead), values[inside]
    factors = None if packed.column_scales is None else packed.column_scales[:, start - lead : stop]
    return _assemble(packed.codes[:, blocks], packed.scales[:, blocks], packed.levels, *outliers, factors), lead


def can_stack(parts: Sequence[Packed]) -> bool:
    """A tile of 16 rows must have one set of column scales."""
    alike = all(x.codes.shape[1:] == parts[0].codes.shape[1:] and x.levels.equal(parts[0].levels) for x in parts)
    plain = [x.column_scales is None for x in parts]
    return alike and (len(parts) == 1 or all(plain) or not (any(plain) or any(len(x.codes) % 16 for x in parts)))


def stack(parts: Sequence[Packed]) -> Packed:
    """One matrix with the rows of each in turn. Where their sizes differ, column scales are repeated."""
    pieces = zip(*((x.codes, x.scales, *_outliers(x)) for x in parts), strict=True)
    codes, scales, counts, places, values = map(torch.cat, pieces)
    size = math.gcd(*(len(x.codes) for x in parts))
    factors = [x.column_scales.expand(len(x.codes) // size, -1, -1) for x in parts if x.column_scales is not None]
    return _assemble(codes, scales, parts[0].levels, counts, places, values, torch.cat(factors) if factors else None)
