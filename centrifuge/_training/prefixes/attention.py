"""Attention whose keys and values are partly in a prefix cache."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.inputs import without_autocast
from centrifuge._training.layers.attention import TreeMask
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.tree import as_rows
from centrifuge._training.packing.rows import Subset
from centrifuge._training.prefixes.split import Split


def table_names(layer: int) -> tuple[Hashable, Hashable]:
    """Of a layer's keys, and of its values."""
    return ("k", layer), ("v", layer)


class _WithMoreKeys(TreeMask):
    """Its queries attend to other keys and values too, beside those of their own call."""

    def all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [rows, kv_heads, dim]."""
        raise NotImplementedError

    def compute(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        keys, values = (x.transpose(0, 1)[None] for x in self.all_keys(as_rows(k), as_rows(v)))
        return super().compute(q, keys, values, sinks, scale, softcap)


class FillingMask(_WithMoreKeys):
    """The mask for the rows that are new to the cache. It writes their keys and values there."""

    def __init__(self, tree: TreeMask, split: Split, layer: int) -> None:
        super().__init__(tree.original, tree.passed, tree.spans, tree.backend, tree.group)
        self.split = split
        self.names = table_names(layer)

    def all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.split.index(k.device).all_slots
        return self.split.write(self.names[0], k)[slots], self.split.write(self.names[1], v)[slots]


class ReadingMask(_WithMoreKeys):
    """The mask for some `rows` that read all other keys and values from the cache, and leave no gradient there."""

    def __init__(self, tree: TreeMask, split: Split, layer: int, rows: Subset) -> None:
        super().__init__(tree.original, tree.passed, tree.spans, tree.backend, tree.group)
        self.split = split
        self.names = table_names(layer)
        self.rows = rows

    def all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.names
        return self.split.among_cached(keys, self.rows, k), self.split.among_cached(values, self.rows, v)


class CachedMask(_WithMoreKeys):
    """The mask for a pass's own rows beside cached ones. If the layer `learns`, the cached ones get gradient."""

    def __init__(self, tree: TreeMask, split: Split, layer: int, learns: bool) -> None:
        super().__init__(tree.original, tree.passed, tree.spans, tree.backend, tree.group)
        self.split = split
        self.names = table_names(layer)
        self.with_cached_keys = split.merge(self.names[0], learns)
        self.with_cached_values = split.merge(self.names[1], learns)

    def vary_lengths(self) -> None:
        """Tells the compiler that another pass has other numbers of rows."""
        for x in (*self.with_cached_keys, *self.with_cached_values):
            if x is not None:
                private.vary_length(x)

    def kernels(self, q: Tensor, scale: float, softcap: float | None) -> Attention:
        plain = super().kernels(q, scale, softcap)
        return CachedAttention(plain.spans, scale, softcap, plain.backend, self.split, self.names)

    def all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.with_cached_keys(k), self.with_cached_values(v)


@dataclass(frozen=True)
class CachedAttention(Attention):
    """For a caller that runs the backward itself, and knows only the pass's own rows.

    All cached keys get their gradient. The pass that flushes it discards that of the rows which it leaves out.
    """

    split: Split
    names: tuple[Hashable, Hashable]

    @torch.no_grad()
    def _merged(self, *tensors: Tensor) -> list[Tensor]:
        """[1, own, heads, dim] to [1, packed, heads, dim]."""
        return [self.split.merge(name, False)(x[0])[None] for name, x in zip(self.names, tensors, strict=False)]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Saved:
        k, v = (x.detach().transpose(1, 2) for x in (k, v))
        keys, values = (x.transpose(1, 2) for x in self._merged(k, v))
        return super().forward(q, keys, values, sinks)._replace(k=k, v=v)

    def forward_on(self, rows: Rows, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Saved:
        keys, values = self._merged(k, v)
        return super().forward_on(rows, q, keys, values, sinks)._replace(k=k, v=v)

    def backward(self, saved: Saved, rows: Rows, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = (x[0] for x in self._merged(saved.k, saved.v))
        with without_autocast(dout.device):
            inputs = dout.contiguous(), saved.q, keys, values, saved.out, saved.lse
            kernels = self.own_kernels(saved.q, keys)
            dq, dk, dv = kernels.backward(*inputs, self.of_queries(rows), self.scale, self.softcap)
        return dq, self._of_own_rows(self.names[0], dk, rows), self._of_own_rows(self.names[1], dv, rows)

    def _of_own_rows(self, name: Hashable, gradient: Tensor, rows: Rows) -> Tensor:
        """Takes on the pending gradient of the rows that are flushed, and leaves that of the cached ones pending."""
        index = self.split.index(gradient.device)
        pending = self.split.cache.tables[name].pending_grad
        assert pending is not None
        own = gradient[index.own[rows.index]]
        own += pending[index.flushed_slots[rows.index]]
        pending.index_add_(0, index.slots, gradient.index_fill_(0, index.own, 0).to(pending.dtype))
        return own

    def received(self, rows: Rows, q: Tensor, k: Tensor, lse: Tensor, weight: Tensor) -> Tensor:
        return super().received(rows, q, self._merged(k)[0], lse, weight)[:, self.split.index(q.device).own]
