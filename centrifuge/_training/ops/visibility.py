"""Attention masks in O(rows) memory: that of a `[batch, seq]` batch, and that of rows in one list."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


def document_starts(is_start: Tensor) -> Tensor:
    """For each row of [batch, seq], the position of the last start at or before it."""
    return (is_start * torch.arange(is_start.shape[1], device=is_start.device)).cummax(1).values


def document_ends(is_start: Tensor) -> Tensor:
    """For each row of [batch, seq], the position after its document's last row."""
    return is_start.shape[1] - document_starts(is_start.roll(-1, 1).flip(1)).flip(1)


class Spans(NamedTuple):
    """Query i sees key j if `bounds[0, i] <= j < bounds[1, i]` and `i < ends[j]`. Both are int32.

    The rows of a tree are listed depth first, so a key's descendants follow it, and `ends` is where they stop. That
    alone describes documents, shared prefixes and masked keys, whose end is 0. `bounds` adds windows and blocks.
    """

    bounds: Tensor  # [2, queries]
    ends: Tensor  # [keys]
    sequences: int = 0  # if above 0, the mask is no more than this many causal sequences of one length

    def to(self, device: torch.device) -> "Spans":
        return Spans(self.bounds.to(device), self.ends.to(device), self.sequences)

    def of_queries(self, index: Tensor) -> "Spans":
        """The spans of the queries at a rising `index`."""
        return Spans(self.bounds.index_select(1, index), torch.searchsorted(index, self.ends, out_int32=True))

    def of_keys(self, index: Tensor) -> "Spans":
        return Spans(torch.searchsorted(index, self.bounds, out_int32=True), self.ends.index_select(0, index))


@dataclass(eq=False)
class Visibility:
    """Row t of a sequence sees the keys `first[t] <= j <= last[t]` for which `key_mask[j]` holds.

    All are [batch, seq], and None leaves the plain causal mask. `first` and `last` never decrease along a sequence.
    `last` ends a block of rows that see each other, such as an image's.
    """

    first: Tensor | None = None
    key_mask: Tensor | None = None
    last: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is the causal mask and no more."""
        return self.first is None and self.key_mask is None and self.last is None

    def to(self, device: torch.device) -> "Visibility":
        first, key_mask, last = (None if x is None else x.to(device) for x in (self.first, self.key_mask, self.last))
        return Visibility(first, key_mask, last)

    def spans(self, batch: int, seq: int, device: torch.device) -> Spans:
        """The spans of all rows, one sequence after another."""
        position = torch.arange(seq, device=device)
        offset = torch.arange(batch, device=device)[:, None] * seq
        first = torch.zeros_like(position) if self.first is None else self.first
        bounds = offset + first, offset + (position if self.last is None else self.last) + 1
        ends = offset + (seq if self.first is None else document_ends(self.first == position))
        ends = ends.expand(batch, seq) if self.key_mask is None else ends * self.key_mask
        return Spans(torch.stack(bounds).flatten(1).int(), ends.flatten().int(), batch * self.is_plain)
