"""Attention of a filtered pass whose keys are partly cached. The replay knows only the rows that the pass computes."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from centrifuge._runtime.inputs import without_autocast
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows
from centrifuge._training.prefixes.split import Split


@dataclass(frozen=True)
class CachedAttention(Attention):
    """All cached keys get their gradient. The pass that pays discards that of the rows which it drops."""

    split: Split
    names: tuple[Hashable, Hashable]  # of the tables of keys and of values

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
        index, keys = self.split.index(dout.device), (x[0] for x in self._merged(saved.k, saved.v))
        with without_autocast(dout.device):
            inputs = dout.contiguous(), saved.q, *keys, saved.out, saved.lse
            dq, *gradients = self.own_kernels().backward(*inputs, self.of_queries(rows), self.scale, self.softcap)
        found = []
        for name, gradient in zip(self.names, gradients, strict=True):
            found.append(gradient[index.own[rows.index]])
            if self.split.is_in_backward:  # and not in a trial of the replay
                owed = self.split.cache.tables[name].owed
                assert owed is not None
                found[-1] += owed[index.paid[rows.index]]
                owed.index_add_(0, index.slots, gradient.index_fill_(0, index.own, 0).to(owed.dtype))
        return dq, found[0], found[1]

    def received(self, rows: Rows, q: Tensor, k: Tensor, lse: Tensor, weight: Tensor) -> Tensor:
        return super().received(rows, q, self._merged(k)[0], lse, weight)[:, self.split.index(q.device).own]
