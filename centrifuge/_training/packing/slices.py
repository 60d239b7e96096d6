"""Under sequence parallelism, all ranks find the same packed rows, and each computes a slice of them."""

from __future__ import annotations

import torch
from torch import Tensor

from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._training.packing.rows import Packing


class Slice(Packing):
    """This rank's rows of another packing. To go from them to the batch is a collective."""

    def __init__(self, whole: Packing, group: SequenceGroup) -> None:
        rows = group.own_index(whole.count, whole.device)
        index = rows if whole.index is None else whole.index[rows]
        super().__init__(whole.shape, whole.device, index, whole.tree, whole.copies)
        self.skipped = whole.skipped
        self._whole = whole
        self._group = group

    @property
    def unsliced(self) -> Packing:
        return self._whole

    def on(self, device: torch.device) -> Packing:
        return self if device == self.device else Slice(self._whole.on(device), self._group)

    def own_rows(self, x: Tensor) -> Tensor:
        return self._group.own_slice(x[0])[None]

    def gathered(self, x: Tensor) -> Tensor:
        return self._group.gather(x[0], self._whole.count)[None]

    def expand(self, x: Tensor, checked: bool = False) -> Tensor:
        return self._whole.expand(self.gathered(x), checked)

    def refuse_stray(self, gradient: Tensor) -> None:
        self._whole.refuse_stray(gradient)

    def sum_of_copies(self, gradient: Tensor) -> Tensor:
        return self._group.sum_to_slices(self._whole.sum_of_copies(gradient)[0])[None]
