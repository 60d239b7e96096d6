"""Causal masks in O(seq) memory, and the key spans that the kernels get from them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge.ops._rows import Rows


def document_starts(is_start: Tensor) -> Tensor:
    """For each row of [batch, seq], the position of the last start at or before it."""
    return (is_start * torch.arange(is_start.shape[1], device=is_start.device)).cummax(1).values


@dataclass(eq=False)
class Visibility:
    """Row t sees the keys `first[t] <= j <= t` for which `key_mask[j]` holds.

    Both are [batch, seq], and None restricts nothing. `first` never decreases along a sequence.
    """

    first: Tensor | None = None
    key_mask: Tensor | None = None
    _forward: dict[torch.device, tuple[Tensor | None, Tensor]] = field(default_factory=dict, repr=False)

    @property
    def is_plain(self) -> bool:
        return self.first is None and self.key_mask is None

    def _spans(self, listed: Tensor, queries: Tensor) -> Tensor:
        """Each query's [start, stop) in the list of the keys that `listed` [batch, seq] marks."""
        before = F.pad(listed.flatten().cumsum(0, dtype=torch.int32), (1, 0))
        start = queries - queries % listed.shape[1]
        if self.first is not None:
            start = start + self.first.to(queries.device).flatten()[queries]
        return before[torch.stack((start, queries + 1))]

    def forward_spans(self, batch: int, seq: int, device: torch.device) -> tuple[Tensor | None, Tensor]:
        """The order of the keys (None: as they are), masked ones last, and every row's span in it."""
        if device not in self._forward:
            order, real = None, torch.ones(batch, seq, dtype=torch.bool, device=device)
            if self.key_mask is not None:
                real = self.key_mask.to(device)
                order = (~real).flatten().argsort(stable=True)
            self._forward[device] = order, self._spans(real, torch.arange(batch * seq, device=device))
        return self._forward[device]

    def backward_spans(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The order of the keys (kept, dropped, masked), and each kept row's kept and dropped spans."""
        if self not in rows.derived:
            kept, dropped = rows.keep, ~rows.keep
            if self.key_mask is not None:
                real = self.key_mask.to(kept.device)
                kept, dropped = kept & real, dropped & real
            order = (2 - 2 * kept.byte() - dropped.byte()).flatten().argsort(stable=True)
            later = self._spans(dropped, rows.index) + kept.sum(dtype=torch.int32)
            rows.derived[self] = order, torch.cat((self._spans(kept, rows.index), later))
        return rows.derived[self]
