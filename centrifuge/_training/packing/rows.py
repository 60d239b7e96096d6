"""Which rows of a batch are computed, in what order, and the moves between them and the batch."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime.sharding import local, map_rows
from centrifuge._training.ops.visibility import Spans, Visibility, document_starts

ON_PADDING = "Mask the loss with attention_mask, or patch with compact=False."
_WIDENED_AT_ONCE = 2**26  # elements


class Tree(NamedTuple):
    """The copies of a batch. Each field is [batch, seq]. A place is a position counted through the batch."""

    first: Tensor  # the place of each row's first copy; mostly its own
    nodes: Tensor  # the rows that later ones follow from. Padding is a leaf
    starts: Tensor  # of the documents
    ends: Tensor  # where each row's descendants stop, among the packed rows

    @classmethod
    def of_copies(cls, first: Tensor) -> Tree:
        """For rows on which no attention of ours will run."""
        unused = first.new_empty(0)
        return cls(first, unused, unused, unused)


class Packing:
    """`index` has the place of each packed row; None is all rows, in the batch's order.

    With a `tree`, they are listed depth first, and `copies` rows take the values of others. The rest are skipped.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        device: torch.device,
        index: Tensor | None = None,
        tree: Tree | None = None,
        copies: int = 0,
    ) -> None:
        self.shape = shape
        self.device = device
        self.index = index
        self.tree = tree
        self.copies = copies
        self.saves = index is not None  # it has fewer rows than the batch
        self.count = shape[0] * shape[1] if index is None else len(index)
        self.skipped = shape[0] * shape[1] - self.count - copies
        self._elsewhere: dict[torch.device, Packing] = {}

    def on(self, device: torch.device) -> Packing:
        if device != self.device and device not in self._elsewhere:
            index = self.index
            tree = self.tree and Tree(*(x.to(device) for x in self.tree))
            moved = Packing(self.shape, device, None if index is None else index.to(device), tree, self.copies)
            self._elsewhere[device] = moved
        return self._elsewhere.get(device, self)

    @functools.cached_property
    def first(self) -> Tensor:
        return self.tree.first if self.tree else self._places

    @functools.cached_property
    def _places(self) -> Tensor:
        return torch.arange(self.shape[0] * self.shape[1], device=self.device).view(self.shape)

    @functools.cached_property
    def source(self) -> Tensor:
        """[batch, seq]: the packed row that has each one's values, or -1."""
        if self.index is None:
            return self._places
        places = self._places.flatten()
        return torch.full_like(places, -1).index_copy_(0, self.index, places[: self.count])[self.first]

    @functools.cached_property
    def present(self) -> Tensor:
        return self.source >= 0

    @functools.cached_property
    def computed(self) -> Tensor:
        return self.present & (self.first == self._places)

    @functools.cached_property
    def _skipped(self) -> Tensor:
        return torch.nonzero_static(~self.present.flatten(), size=self.skipped)[:, 0]

    def take(self, x: Tensor) -> Tensor:
        """[batch or 1, seq, ...] to [1, packed, ...]. A shared row's gradient goes to its first copy."""
        if self.index is None:
            return x.expand(self.shape[0], *x.shape[1:]).reshape(1, self.count, *x.shape[2:])
        index = self.on(x.device).index
        assert index is not None
        return (_Take.apply if x.requires_grad else _select)(
            x, index if len(x) == self.shape[0] else index % self.shape[1]
        )

    def expand(self, x: Tensor, checked: bool = False) -> Tensor:
        """[1, packed, ...] to [batch, seq, ...]. Skipped rows are zeros. If `checked`, gradient there raises."""
        if self.index is None:
            return x.reshape(*self.shape, *x.shape[2:])
        return Expand.apply(x, self.on(x.device), checked)

    def refuse_stray(self, gradient: Tensor) -> None:
        """Raises if a gradient [batch, seq, ...] reaches a skipped row. It copies none, as logits may be huge."""
        if not self.skipped or not gradient.numel():
            return
        rows = gradient.detach().reshape(*self.shape, -1)
        stray = ((rows.amax(2) > 0) | (rows.amin(2) < 0)) & ~self.present
        if count := int(stray.sum()):
            raise RuntimeError(f"Gradient reached {count} tokens of padding, which were not computed. {ON_PADDING}")

    def sum_of_copies(self, gradient: Tensor) -> Tensor:
        """The backward of `expand`. It adds in at least fp32."""
        if not self.copies:
            return gradient.flatten(0, 1)[None] if self.index is None else _select(gradient, self.index)
        wide = torch.promote_types(gradient.dtype, torch.float32)
        sums = gradient.new_zeros(self.count + 1, *gradient.shape[2:], dtype=wide)  # the first takes the skipped rows
        at_once = max(1, _WIDENED_AT_ONCE // gradient[0, 0].numel())
        places = (self.source.flatten() + 1).split(at_once)
        for some_places, rows in zip(places, gradient.flatten(0, 1).split(at_once), strict=True):
            sums.index_add_(0, some_places, rows.to(wide))
        return sums[None, 1:].to(gradient.dtype)

    # These three change nothing, unless this is one rank's `Slice`.

    @property
    def unsliced(self) -> Packing:
        return self

    def gathered(self, x: Tensor) -> Tensor:
        """From [1, packed, ...] to the rows of `unsliced`."""
        return x

    def own_rows(self, x: Tensor) -> Tensor:
        """Inverse of `gathered`."""
        return x

    # Among the copies.

    def count_in_batch(self, mask: Tensor) -> Tensor:
        """How many of the batch's rows take their values from the packed rows in this mask."""
        return (mask[self.source] & self.present).sum()

    def summed(self, x: Tensor) -> Tensor:
        """For x [batch, seq], the sum over the copies at the first, and zero at the others."""
        return x.new_zeros(x.numel()).index_add_(0, self.first.flatten(), x.flatten()).view_as(x)

    def spread(self, x: Tensor) -> Tensor:
        """Gives each row the value of its first copy."""
        return x.flatten(0, 1).index_select(0, self.first.flatten()).view(x.shape)

    def any(self, mask: Tensor) -> Tensor:
        return self.spread(self.summed(mask.int()) > 0)

    def spans(self, visibility: Visibility, checked: bool = True) -> tuple[Spans, Tensor | None]:
        """The mask for the packed rows. If `checked`, also whether it shows some copies other rows than the first."""
        if self.tree is None:
            spans = visibility.spans(self.shape[0], self.shape[1], self.device)
            return spans if self.index is None else spans.of_queries(self.index).of_keys(self.index), None
        _, nodes, starts, ends = self.tree
        position = self._places % self.shape[1]
        keys = torch.ones_like(nodes) if visibility.key_mask is None else visibility.key_mask
        next_node = self.shape[1] - 1 - document_starts(nodes.flip(1)).flip(1)
        low = (next_node[:, :1] if visibility.first is None else next_node.gather(1, visibility.first)).minimum(
            position
        )
        high = (
            position if visibility.last is None else document_starts(nodes).gather(1, visibility.last).maximum(position)
        )
        bounds = torch.stack((self.source.gather(1, low), self.source.gather(1, high) + 1), 2)
        spans = Spans(self.take(bounds)[0].T.contiguous().int(), self.take(ends * keys)[0].int())
        if not checked:
            return spans, None
        unlike = (bounds != self.spread(bounds)).any(2) | (keys != self.spread(keys))
        astray = (low < document_starts(starts)) | (~nodes & (high > position))
        astray |= document_starts(starts).gather(1, high) > position
        return spans, (((unlike | astray) & self.present) | (keys & ~nodes)).any()


class Subset(Packing):
    """The `rows` of another packing, a rising index. To it the others are skipped, but attention still sees them."""

    def __init__(self, whole: Packing, rows: Tensor, count_in_batch: int) -> None:
        index = rows if whole.index is None else whole.index[rows]
        super().__init__(whole.shape, whole.device, index, whole.tree, count_in_batch - len(rows))
        self.whole = whole
        self.rows = rows


def _select(x: Tensor, index: Tensor) -> Tensor:
    return map_rows(x, 2, lambda part: part.flatten(0, 1).index_select(0, index)[None])


# These two save no tensor, so a checkpoint's second run may differ from its first in whether it calls them.


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = x.shape[:2]
        return _select(x, index).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        def placed(part: Tensor) -> Tensor:
            zeros = part.new_zeros(ctx.shape.numel(), *part.shape[2:])
            return zeros.index_add_(0, ctx.index, part[0]).unflatten(0, ctx.shape)

        return map_rows(gradient, 2, placed), None


class Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, checked: bool) -> Tensor:
        def expanded(part: Tensor) -> Tensor:
            dense = part[0].index_select(0, packing.source.flatten().clamp(min=0))
            return (dense.index_fill_(0, packing._skipped, 0) if packing.skipped else dense).unflatten(0, packing.shape)

        ctx.packing = packing
        ctx.checked = checked
        ctx.set_materialize_grads(False)
        return map_rows(x, 2, expanded).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        if ctx.checked:
            ctx.packing.refuse_stray(local(gradient))
        return map_rows(gradient, 2, ctx.packing.sum_of_copies), None, None
