"""A batch as one sequence of distinct rows, with no padding and no copies, and attention on that."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime.sharding import map_rows
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.visibility import Visibility

_WORDS_IN_CACHE = 2**17


def bits(x: Tensor) -> Tensor:
    """[batch, seq, ...] as whole numbers [batch, seq, n], which are equal where the rows are, NaN or not."""
    raw = x.detach().reshape(-1).contiguous()
    raw = raw.as_strided(raw.shape, (1,)).view(torch.uint8)  # one element is contiguous at any stride
    is_aligned = not (len(raw) // (x.shape[0] * x.shape[1]) | raw.storage_offset()) % 4
    return (raw.view(torch.int32) if is_aligned else raw).view(*x.shape[:2], -1)


def differs(x: Tensor, first: Tensor) -> Tensor:
    """Whether any row of x [batch or 1, seq, ...] is not that at its place in `first`."""
    x, seq = bits(x), first.shape[1]
    rows, theirs = x.flatten(0, 1), first % (len(x) * seq)
    if x.is_cuda:
        return (rows[theirs] != x).any()
    own = torch.arange(first.numel()).view_as(first) % len(rows)
    pairs = torch.stack((own, theirs))[:, own != theirs].split(max(1, _WORDS_IN_CACHE // max(1, x.shape[2])), 1)
    return torch.tensor(not all(torch.equal(rows.index_select(0, a), rows.index_select(0, b)) for a, b in pairs))


class Packing:
    """`first` [batch, seq] has the place of each row's first copy, counted through the batch; mostly its own.

    `rows` are those that are computed, and `copies` counts those that take another's values. The rest are skipped.
    """

    def __init__(self, first: Tensor, rows: Rows, copies: int) -> None:
        self.first, self.rows, self.copies = first, rows, copies
        self.skipped = first.numel() - rows.count - copies
        self.present = rows.keep.flatten()[first]
        self.source = torch.where(self.present, rows.keep.flatten().cumsum(0)[first] - 1, -1)
        self._elsewhere: dict[torch.device, Packing] = {}

    def on(self, device: torch.device) -> Packing:
        if device != self.first.device and device not in self._elsewhere:
            self._elsewhere[device] = Packing(self.first.to(device), self.rows.on(device), self.copies)
        return self._elsewhere.get(device, self)

    @functools.cached_property
    def _skipped(self) -> Tensor:
        return torch.nonzero_static(~self.present.flatten(), size=self.skipped)[:, 0]

    @functools.cached_property
    def _copies(self) -> Rows:
        return Rows(self.present & ~self.rows.keep, self.rows.backend, self.copies)

    def expand(self, x: Tensor) -> Tensor:
        """[computed, ...] to [batch, seq, ...], with zeros in the skipped rows."""

        def expanded(part: Tensor) -> Tensor:
            dense = part.index_select(0, self.source.flatten().clamp(min=0))
            return (dense.index_fill_(0, self._skipped, 0) if self.skipped else dense).unflatten(0, self.first.shape)

        return map_rows(x, 1, expanded)

    def total(self, x: Tensor) -> Tensor:
        """[batch, seq, ...] to [computed, ...], summed over the copies."""
        wide, owners = torch.promote_types(x.dtype, torch.float32), self._copies.gather(self.source)
        return self.rows.gather(x).to(wide).index_add_(0, owners, self._copies.gather(x).to(wide)).to(x.dtype)

    def summed(self, x: Tensor) -> Tensor:
        """Of [batch, seq]: the sum over the copies at the first, and zero at the others."""
        return x.new_zeros(x.numel()).index_add_(0, self.first.flatten(), x.flatten()).view_as(x)

    def spread(self, x: Tensor) -> Tensor:
        """Gives each row the value of its first copy."""
        return x.flatten(0, 1)[self.first]

    def any(self, mask: Tensor) -> Tensor:
        return self.spread(self.summed(mask.int()) > 0)

    def replayed(self, kept: Rows) -> Rows:
        """Where the `kept` rows of the batch lie among the computed ones."""
        if self not in kept.derived:
            kept.derived[self] = _Replayed(self, kept)
        return kept.derived[self]

    def seen(self, visibility: Visibility) -> Visibility:
        """The same mask, for the computed rows."""
        if self.copies:
            return Shared(visibility.first, visibility.key_mask, visibility.last, packing=self)
        index, before = self.rows.index, F.pad(self.rows.keep.flatten().cumsum(0), (1, 0))
        start = index - index % self.first.shape[1]
        first = before[start + (0 if visibility.first is None else self.rows.gather(visibility.first))]
        real = None if visibility.key_mask is None else self.rows.gather(visibility.key_mask)[None]
        last = None if visibility.last is None else before[start + self.rows.gather(visibility.last) + 1][None] - 1
        return Visibility(first[None], real, last)


class _Replayed(Rows):
    """Unless `kept` is merged, a computed row comes once for each of its kept copies."""

    def __init__(self, packing: Packing, kept: Rows) -> None:
        self.backend, self.count, self.derived = kept.backend, kept.count, {}
        self.index = kept.gather(packing.source)
        self.keep = kept.keep.new_zeros(1, packing.rows.count).index_fill_(1, self.index, True)
        self.apart = None if kept.merged else (kept.keep, kept.index)


@dataclass(eq=False, kw_only=True)
class Shared(Visibility):
    """Each computed row attends from the place of its first copy. Keys are listed once for each copy, as they are
    few beside the queries: so a query still sees one span, and its products are done once.

    `first` and `key_mask` are those of the whole batch.
    """

    packing: Packing

    @property
    def is_plain(self) -> bool:
        return False

    def runs(self, batch: int, seq: int, device: torch.device) -> None:
        return None

    def _keys(self, order: Tensor | None, packing: Packing) -> Tensor:
        """The skipped rows are masked, and so are among the last, which no query sees."""
        source = packing.source.flatten()
        return source if order is None else source[order[: len(source) - packing.skipped]].clamp(min=0)

    def _places(self, rows: Rows, packing: Packing) -> Tensor:
        apart = getattr(rows, "apart", None)
        return apart[1] if apart else packing.rows.index[rows.index]

    def forward_spans(
        self, batch: int, seq: int, device: torch.device, rows: Rows | None = None
    ) -> tuple[Tensor, Tensor]:
        packing = self.packing.on(device)
        derived = (rows or packing.rows).derived
        if (self, "forward") not in derived:
            order, spans = super().forward_spans(packing.first.shape[0], packing.first.shape[1], device)
            places = packing.rows.index if rows is None else self._places(rows, packing)
            derived[self, "forward"] = self._keys(order, packing), spans.index_select(1, places)
        return derived[self, "forward"]

    def backward_spans(self, rows: Rows) -> tuple[Tensor, Tensor, int]:
        """Counting the kept keys would wait for the device, so all get a gradient, which is zero for the others."""
        if self not in rows.derived:
            packing, apart = self.packing.on(rows.index.device), getattr(rows, "apart", None)
            kept = apart[0] if apart else rows.keep[0, packing.source] & packing.present
            order, spans = self._sorted(kept, self._places(rows, packing))
            keys = self._keys(order, packing)
            owners = kept.flatten().cumsum(0)[order[: len(keys)]] if apart else rows.keep[0].cumsum(0)[keys]
            rows.derived[self], rows.derived[self, "owners"] = (keys, spans, len(keys)), (owners - 1).clamp(min=0)
        return rows.derived[self]

    def by_row(self, gradient: Tensor, rows: Rows, backend: str) -> Tensor:
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        total = wide.new_zeros(rows.count, *wide.shape[1:]).index_add_(0, rows.derived[self, "owners"], wide)
        return total.to(gradient.dtype)
