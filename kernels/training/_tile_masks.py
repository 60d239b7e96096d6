"""Which tiles of keys each tile of queries sees, under `Spans`. It needs no Triton, and never waits for the device."""

from typing import Any

import torch
from torch import Tensor


def _extremes(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """The least and the greatest entry of each tile along the last axis, and where each tile starts."""
    tiles = torch.cat((x, x[..., -1:].expand(*x.shape[:-1], -x.shape[-1] % size)), -1).unflatten(-1, (-1, size))
    return *tiles.aminmax(dim=-1), torch.arange(0, x.shape[-1], size, device=x.device, dtype=x.dtype)


def tile_masks(spans: Any, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """For tiles of so many queries and keys, [query tiles, key tiles]: which may be seen at all, and which whole."""
    least, most, query = (x[..., None] for x in _extremes(spans.bounds, queries))
    soonest, latest, key = _extremes(spans.ends, keys)
    some = (least[0] < key + keys) & (key < most[1]) & (query < latest)
    whole = (most[0] <= key) & (key + keys <= least[1]) & (query + queries <= soonest)
    return some, whole
