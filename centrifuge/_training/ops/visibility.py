"""Causal masks in O(seq) memory, and the key spans that the kernels get from them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._training.ops.rows import Rows, gather_or_zeros


def document_starts(is_start: Tensor) -> Tensor:
    """For each row of [batch, seq], the position of the last start at or before it."""
    return (is_start * torch.arange(is_start.shape[1], device=is_start.device)).cummax(1).values


class Runs(NamedTuple):
    """The flattened batch, cut wherever a document or padding begins or ends. Real rows see just their own run."""

    boundaries: Tensor  # int32
    longest: int
    padding: Tensor  # the padded rows
    spans: Tensor  # of the keys that each of those sees


@dataclass(eq=False)
class Visibility:
    """Row t sees the keys `first[t] <= j <= last[t]` for which `key_mask[j]` holds.

    All are [batch, seq], and None leaves the plain causal mask. `first` and `last` never decrease along a sequence.
    `last` ends a block of rows that see each other, such as an image's.
    """

    first: Tensor | None = None
    key_mask: Tensor | None = None
    last: Tensor | None = None
    _forward: dict[torch.device, tuple[Tensor | None, Tensor]] = field(default_factory=dict, repr=False)
    _runs: dict[torch.device, Runs | None] = field(default_factory=dict, repr=False)

    @property
    def is_plain(self) -> bool:
        return self.first is None and self.key_mask is None and self.last is None

    def on(self, device: torch.device) -> "Visibility":
        first, key_mask, last = (None if x is None else x.to(device) for x in (self.first, self.key_mask, self.last))
        return Visibility(first, key_mask, last)

    def _spans(self, listed: Tensor, queries: Tensor) -> Tensor:
        """Each query's [start, stop) in the list of the keys that `listed` [batch, seq] marks."""
        before = F.pad(listed.flatten().cumsum(0, dtype=torch.int32), (1, 0))
        start = queries - queries % listed.shape[1]
        last = queries if self.last is None else start + self.last.to(queries.device).flatten()[queries]
        if self.first is not None:
            start = start + self.first.to(queries.device).flatten()[queries]
        return before[torch.stack((start, last + 1))]

    def forward_spans(
        self, batch: int, seq: int, device: torch.device, rows: Rows | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """The order of the keys (None: as they are), masked ones last, and the spans in it of `rows`, or of all."""
        if device not in self._forward:
            order, real = None, torch.ones(batch, seq, dtype=torch.bool, device=device)
            if self.key_mask is not None:
                real = self.key_mask.to(device)
                order = (~real).flatten().argsort(stable=True)
            self._forward[device] = order, self._spans(real, torch.arange(batch * seq, device=device))
        order, spans = self._forward[device]
        return order, spans if rows is None else spans.index_select(1, rows.index)

    def runs(self, batch: int, seq: int, device: torch.device) -> Runs | None:
        """None with a window, a block, or padding amid a document. The first call waits for the device."""
        if device not in self._runs:
            self._runs[device] = self._find_runs(batch, seq, device) if self.last is None else None
        return self._runs[device]

    def _find_runs(self, batch: int, seq: int, device: torch.device) -> Runs | None:
        row = torch.arange(batch * seq, device=device)
        real = torch.ones_like(row, dtype=torch.bool) if self.key_mask is None else self.key_mask.to(device).flatten()
        first = row - row % seq + (0 if self.first is None else self.first.to(device).flatten())
        begins = (first == row) | (real != real.roll(1))
        start = document_starts(begins[None])[0]
        # Each row's keys are the real rows from `first` on. They must lie side by side, and for a real row be its run.
        before = F.pad(real.cumsum(0), (1, 0))
        stop = document_starts(real[None])[0] + real.cummax(0).values
        seen = before[1:] - before[first]
        fits = (seen == 0) | (seen <= stop - start[(stop - 1).clamp(min=0)])
        fits &= ~real | (seen == row + 1 - start)
        found = fits.all(), begins.sum(), (row - start).max() + 1, (~real).sum()
        possible, count, longest, padded = torch.stack(found).tolist()
        if not possible:
            return None
        boundaries = F.pad(torch.nonzero_static(begins, size=count)[:, 0], (0, 1), value=batch * seq).int()
        padding = torch.nonzero_static(~real, size=padded)[:, 0].contiguous()
        return Runs(boundaries, longest, padding, torch.stack((stop - seen, stop))[:, padding].int().contiguous())

    def _sorted(self, kept: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        dropped = ~kept
        if self.key_mask is not None:
            real = self.key_mask.to(kept.device)
            kept, dropped = kept & real, dropped & real
        order = (2 - 2 * kept.byte() - dropped.byte()).flatten().argsort(stable=True)
        later = self._spans(dropped, queries) + kept.sum(dtype=torch.int32)
        return order, torch.cat((self._spans(kept, queries), later))

    def backward_spans(self, rows: Rows) -> tuple[Tensor, Tensor, int]:
        """The order of the keys (kept, dropped, masked); each row's kept and dropped spans; the most kept keys."""
        if self not in rows.derived:
            rows.derived[self] = *self._sorted(rows.keep, rows.index), rows.count
        return rows.derived[self]

    def by_row(self, gradient: Tensor, rows: Rows, backend: str) -> Tensor:
        """From that of the kept keys, in their order."""
        if self.key_mask is None:
            return gradient
        if (places := rows.derived.get((self, "places"))) is None:
            real = rows.gather(self.key_mask.to(gradient.device))  # a masked row is not in the list of keys
            places = rows.derived[self, "places"] = torch.where(real, real.cumsum(0) - 1, -1)
        return gather_or_zeros(gradient, places, backend)
