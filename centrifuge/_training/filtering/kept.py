"""A mask of kept rows, as `Rows` among the packed ones."""

from typing import Any

import torch
from torch import Tensor

from centrifuge._training.ops.rows import Rows
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.rows import Packing


class Kept:
    """`counts` must be read first, so that several masks can share one wait for the device.

    A shared row is kept if any of its copies is.
    """

    def __init__(self, layout: Layout, keep: Tensor) -> None:
        self.layout = layout
        packing = layout.packing.on(keep.device)
        self.mask = (packing.any(keep) if packing.copies else keep) & packing.present if packing.saves else keep
        self.counts: list[Any] = [self.mask.sum(), (self.mask & layout.own.on(keep.device).computed).sum()]
        self._rows: dict[bool, Rows] = {}

    def rows(self, device: torch.device, packing: Packing) -> Rows:
        """`packing` is the layout's own, or has every row."""
        if packing.saves not in self._rows:
            self._rows[packing.saves] = self.layout.rows(packing.take(self.mask), self.counts[packing.saves])
        return self._rows[packing.saves].on(device)


def read(kept: list[Kept], *others: Tensor) -> list[int]:
    """Reads the counts of each, and returns the values of the `others`."""
    values = iter(torch.stack([*(count for each in kept for count in each.counts), *others]).tolist())
    for each in kept:
        each.counts = [next(values) for _ in each.counts]
    return list(values)
