"""Where a forward pass's rows lie."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.visibility import Visibility, document_starts
from centrifuge._training.packing.rows import Packing


def _up_to_the_last(mask: Tensor) -> Tensor:
    return mask.flip(1).cummax(1).values.flip(1)


class CachedRows(Protocol):
    """What the rest of a step must know of a pass that takes some rows from a prefix cache."""

    @property
    def own(self) -> Packing:
        """The packed rows that the layers run on."""

    filled: int  # rows that this pass has put there

    def flushed_rows(self) -> Tensor | None:
        """[batch, seq]: the rows whose pending gradient this pass's backward carries. None if there are none."""

    def rows_kept_earlier(self) -> Tensor | None:
        """[batch, seq]: those of them that an earlier micro-batch has given a loss, or has named."""


class Layout:
    """The first layer gives it its shape."""

    def __init__(self, backend: str, virtual_tokens: int = 0) -> None:
        self.virtual_tokens = virtual_tokens
        self.shape: tuple[int, ...] = ()
        self.device = torch.device("cpu")
        self.compact = False  # rows that change nothing may be left out
        self.mixes = False  # some layer mixes tokens with no mask, and so reads all earlier rows of the sequence
        self.visibility = Visibility()  # the first layer's
        self.visibilities: list[Visibility] = []
        self.packing = Packing((0, 0), self.device)  # the first layer's. Later ones may take every row
        self.cached: CachedRows | None = None
        self.reused_rows = 0  # that an earlier micro-batch has computed
        self.computed_padding = 0  # rows that the packing skips, and that filled up a call of the model
        self.backend = backend  # as the user gave it

    def padded(self, x: Any) -> Any:
        """The caller's rows, after the virtual tokens that it does not know of."""
        if not isinstance(x, Tensor) or not x.dim():
            return x
        missing = self.virtual_tokens if x.shape[-1] + self.virtual_tokens == self.shape[1] else 0
        return F.pad(x.detach().to(self.device), (missing, 0))

    def positions(self, device: torch.device) -> Tensor:
        return torch.arange(self.shape[1], device=device).expand(self.shape)

    def virtual(self, device: torch.device) -> Tensor:
        return self.positions(device) < self.virtual_tokens

    def real(self, device: torch.device) -> Tensor:
        """The rows that a token may depend on."""
        if (mask := self.visibility.key_mask) is None:
            return torch.ones(self.shape, dtype=torch.bool, device=device)
        return _up_to_the_last(mask.to(device)) if self.mixes else mask.to(device)

    @property
    def looks_ahead(self) -> bool:
        return any(each.last is not None for each in (self.visibility, *self.visibilities))

    def starts(self, device: torch.device) -> Tensor:
        """The rows that see no earlier one."""
        first = self.visibility.first
        return self.positions(device) == (0 if first is None else first.to(device))

    def keys_seen(self, visibility: Visibility) -> Tensor:
        """How many keys each row sees under a causal mask."""
        keys = torch.ones_like(self.real(self.device)) if visibility.key_mask is None else visibility.key_mask
        so_far = keys.cumsum(1)
        return so_far if visibility.first is None else so_far - (so_far - keys.long()).gather(1, visibility.first)

    def with_blocks(self, active: Tensor) -> Tensor:
        """Adds the last row of each block that has an `active` one. The blocks of different masks may overlap."""
        lasts = [v.last.to(active.device) for v in self.visibilities if v.last is not None]
        if not lasts:
            return active
        is_end = torch.stack([last == self.positions(active.device) for last in lasts]).all(0)
        ends = self.shape[1] - 1 - document_starts(is_end.flip(1)).flip(1)
        return active | (torch.zeros_like(ends).scatter_add_(1, ends, active.long()) > 0)

    def reached(self, active: Tensor) -> Tensor:
        """The rows from which some layer's attention leads to an `active` one."""
        firsts = [v.first for v in self.visibilities]
        position = self.positions(active.device)
        active = self.with_blocks(active)
        if self.mixes or not firsts or any(first is None for first in firsts):
            return _up_to_the_last(active)
        starts = torch.stack([position == first.to(active.device) for first in firsts if first is not None]).all(0)
        document = document_starts(starts)
        last = torch.full_like(document, -1).scatter_reduce_(1, document, position.masked_fill(~active, -1), "amax")
        return position <= last.gather(1, document)

    @property
    def own(self) -> Packing:
        """The rows that the layers' backward may run on."""
        return self.packing if self.cached is None else self.cached.own

    @property
    def filled_rows(self) -> int:
        return 0 if self.cached is None else self.cached.filled

    def not_cached(self, rows: Tensor) -> Tensor:
        if self.cached is None:
            return rows
        return rows & (self.own.present | ~self.packing.present).to(rows.device)

    def shared(self, device: torch.device) -> Packing | None:
        """The packing, if it has copies."""
        return self.packing.on(device) if self.packing.copies else None

    def rows(self, keep: Tensor, count: int) -> Rows:
        return Rows(keep, self.backend, count)
