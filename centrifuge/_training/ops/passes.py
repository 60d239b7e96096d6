"""The forward and the backward of attention under `Spans`, on all rows or on the kept ones, by the fastest kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import without_autocast
from centrifuge._training.ops import candidates, libraries
from centrifuge._training.ops.attention_checks import AttentionVariant, CausalForwardVariant, Kernels, kernels_of
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.sinks import with_sinks
from centrifuge._training.ops.visibility import Spans


class Saved(NamedTuple):
    """All rows, as [batch, seq, heads, ...]. For the backward, q, out and lse are the kept rows, [kept, heads, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor

    def on(self, rows: Rows) -> Saved:
        return Saved(rows.gather(self.q), self.k, self.v, rows.gather(self.out), rows.gather(self.lse))


def _listed(*tensors: Tensor) -> list[Tensor]:
    return [x.flatten(0, 1).contiguous() for x in tensors]


@dataclass(frozen=True)
class Attention:
    spans: Spans
    scale: float
    softcap: float | None
    backend: str  # as the user gave it

    def _variant(self, q: Tensor, k: Tensor, has_sinks: bool = False) -> AttentionVariant:
        return AttentionVariant(q.dtype, q.shape[1], k.shape[1], q.shape[2], self.softcap is not None, has_sinks)

    def own_kernels(self, q: Tensor, k: Tensor) -> Kernels:
        """Those that take any queries, and can leave out keys' gradients. q and k are [rows, heads, dim]."""
        return kernels_of(backends.choose(self.backend, q.device, self._variant(q, k)))

    def kernels(self, q: Tensor, k: Tensor, has_sinks: bool) -> Kernels:
        """The fastest for a pass on all rows."""
        return candidates.choose(self.backend, q, self._variant(q, k, has_sinks), self.spans, self.scale)

    def _as_sequences(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In SDPA's layout, with one of the spans' plain sequences in each row of the batch."""
        count = self.spans.sequences
        if q.shape[0] != count:
            q, k, v = (x.transpose(1, 2).flatten(0, 1).unflatten(0, (count, -1)).transpose(1, 2) for x in (q, k, v))
        return q, k, v

    def library(self, q: Tensor, k: Tensor, v: Tensor) -> str | None:
        """The library for a plain causal forward of q, k and v in SDPA's layout, if this is one."""
        own = backends.native_to(q.device)
        is_plain = self.spans.sequences and self.softcap is None and self.scale > 0
        if not is_plain or self.backend not in ("auto", own) or backends.declines(own, q.device, q.dtype, q.shape[3]):
            return None
        name = libraries.provider(*self._as_sequences(q, k, v), self.scale)
        variant = CausalForwardVariant(q.dtype, q.shape[1], k.shape[1], q.shape[3])
        return name if name and backends.is_right(name, q.device, variant) else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Saved:
        """q, k and v in SDPA's layout."""
        with torch.no_grad(), without_autocast(q.device):
            by_token = [(x.detach() if x.requires_grad else x).transpose(1, 2) for x in (q, k, v)]
            shape = by_token[0].shape
            if not q.numel():
                out = q.new_zeros(shape)
                lse = q.new_zeros(shape[:3])
            elif library := self.library(q, k, v):
                out, lse = libraries.forward(library, *self._as_sequences(q, k, v), self.scale)
            else:
                inputs = _listed(*by_token)
                kernels = self.kernels(inputs[0], inputs[1], has_sinks=False)  # which only a backward must know
                out, lse = kernels.forward(*inputs, self.spans, self.scale, self.softcap)
            if out.shape != shape:
                out = out.view(shape)
                lse = lse.reshape(shape[:3])
            q, k, v = by_token
            return Saved(q, k, v, *with_sinks(out, lse, sinks))

    def of_queries(self, rows: Rows) -> Spans:
        if (key := id(self.spans.bounds)) not in rows.derived:
            rows.derived[key] = self.spans.of_queries(rows.index), self.spans  # held, so that the id stays its own
        return rows.derived[key][0]

    def forward_on(self, rows: Rows, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Saved:
        """The forward of the kept rows alone: q [kept, heads, dim] against k and v [batch, seq, heads, dim]."""
        with torch.no_grad(), without_autocast(q.device):
            q = q.detach().contiguous()
            options = (self.of_queries(rows), self.scale, self.softcap)
            keys, values = _listed(k, v)
            out, lse = self.own_kernels(q, keys).forward(q, keys, values, *options)
            return Saved(q, k, v, *with_sinks(out, lse, sinks))

    def backward(self, saved: Saved, rows: Rows, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv of the kept rows, from `dout` of the kept rows: each [kept, heads, dim]."""
        if not dout.numel():
            dq, dk, dv = (x.new_zeros(rows.count, *x.shape[-2:]) for x in saved[:3])
            return dq, dk, dv
        with without_autocast(dout.device):
            keys, values = _listed(saved.k, saved.v)
            inputs = dout.contiguous(), saved.q, keys, values, saved.out, saved.lse
            options = self.of_queries(rows), self.scale, self.softcap
            return self.own_kernels(saved.q, keys).backward(*inputs, *options, rows.index)

    def received(self, rows: Rows, q: Tensor, k: Tensor, lse: Tensor, weight: Tensor) -> Tensor:
        """For each key and KV head, the sum of its probabilities from the queries at `rows`, times their `weight`.

        That is the values' gradient where the output's is the weight.
        """
        with without_autocast(q.device):
            dout = (weight / weight.max().clamp(min=1e-30)).to(q.dtype)[:, None, None].expand_as(q).contiguous()
            q = q.contiguous()
            (keys,) = _listed(k)
            inputs = dout, q, keys, keys, q, lse.contiguous(), self.of_queries(rows)
            _, _, dv = self.own_kernels(q, keys).backward(*inputs, self.scale, self.softcap)
            return dv[..., 0].float().view(k.shape[:3])
