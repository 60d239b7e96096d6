"""Cuts and joins BOF4 matrices without quantizing again, for fused layers and tensor parallelism."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._bof4.reference import Packed


def _assemble(codes: Tensor, scales: Tensor, levels: Tensor, counts: Tensor, places: Tensor, values: Tensor) -> Packed:
    """`counts` has the outliers of each row."""
    if not len(places):
        places, values = places.new_zeros(1), values.new_zeros(1, 2)
    starts = F.pad(counts.cumsum(0), (1, 0)).int()
    return Packed(codes.contiguous(), scales.contiguous(), levels, starts, places, values)


def _outliers(packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """Their counts, columns and values, without a spare entry."""
    total = int(packed.outlier_starts[-1])
    return packed.outlier_starts.diff().long(), packed.outlier_columns[:total], packed.outlier_values[:total]


def rows(packed: Packed, chosen: Tensor) -> Packed:
    counts, places, values = _outliers(packed)
    counts = counts[chosen]
    shifts = (packed.outlier_starts[chosen] - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    entries = torch.arange(len(shifts), device=shifts.device) + shifts
    return _assemble(
        packed.codes[chosen], packed.scales[chosen], packed.levels, counts, places[entries], values[entries]
    )


def columns(packed: Packed, start: int, stop: int) -> tuple[Packed, int]:
    """Blocks stay whole, so this also returns how many columns before `start` came along."""
    block, (counts, places, values) = 2 * packed.codes.shape[2], _outliers(packed)
    blocks, lead, inside = slice(start // block, -(-stop // block)), start % block, (places >= start) & (places < stop)
    counts = torch.bincount(torch.repeat_interleave(counts)[inside], minlength=len(counts))
    outliers = counts, places[inside] - (start - lead), values[inside]
    return _assemble(packed.codes[:, blocks], packed.scales[:, blocks], packed.levels, *outliers), lead


def can_stack(parts: Sequence[Packed]) -> bool:
    return all(x.codes.shape[1:] == parts[0].codes.shape[1:] and x.levels.equal(parts[0].levels) for x in parts)


def stack(parts: Sequence[Packed]) -> Packed:
    """One matrix with the rows of each in turn."""
    codes, scales, *outliers = map(torch.cat, zip(*((x.codes, x.scales, *_outliers(x)) for x in parts), strict=True))
    return _assemble(codes, scales, parts[0].levels, *outliers)
