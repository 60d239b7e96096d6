"""The forward and the backward of attention under `Spans`, on all rows or on the kept ones, by the fastest kernels."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import without_autocast
from centrifuge._training.ops import libraries, spans_cpu, spans_merged, spans_reference
from centrifuge._training.ops.rows import Rows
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


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """`sinks` [heads] are logits that only swell the softmax's sum."""
    if sinks is None:
        return out, lse
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype), torch.logaddexp(lse, sinks)


def sink_gradient(sinks: Tensor, out: Tensor, lse: Tensor, dout: Tensor) -> Tensor:
    return -((sinks - lse).exp() * (dout.to(lse.dtype) * out).sum(-1)).sum(0)


def _listed(*tensors: Tensor) -> list[Tensor]:
    return [x.flatten(0, 1).contiguous() for x in tensors]


@dataclass(frozen=True)
class Attention:
    spans: Spans
    scale: float
    softcap: float | None
    backend: str

    def own_kernels(self) -> ModuleType:
        if self.backend == "triton":
            from centrifuge.kernels.training import _attention

            return _attention
        return spans_cpu if self.backend == "cpu" else spans_reference

    def _suits_libraries(self, q: Tensor) -> bool:
        return self.backend == backends.native_to(q.device) and self.softcap is None and self.scale > 0

    def kernels(self, q: Tensor) -> ModuleType:
        """The kernels that suit a pass on all rows, q [rows, heads, dim]."""
        merges = self._suits_libraries(q) and libraries.is_faster_merged(q, self.spans)
        return spans_merged if merges else self.own_kernels()

    def _as_sequences(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In SDPA's layout, with one of the spans' plain sequences in each row of the batch."""
        count = self.spans.sequences
        if q.shape[0] != count:
            q, k, v = (x.transpose(1, 2).flatten(0, 1).unflatten(0, (count, -1)).transpose(1, 2) for x in (q, k, v))
        return q, k, v

    def library(self, q: Tensor, k: Tensor, v: Tensor) -> str | None:
        """The library for a plain causal forward of q, k and v in SDPA's layout, if this is one."""
        is_plain = self.spans.sequences and self._suits_libraries(q)
        return libraries.provider(*self._as_sequences(q, k, v), self.scale) if is_plain else None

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
                out, lse = self.kernels(inputs[0]).forward(*inputs, self.spans, self.scale, self.softcap)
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
            out, lse = self.own_kernels().forward(q, *_listed(k, v), *options)
            return Saved(q, k, v, *with_sinks(out, lse, sinks))

    def backward(self, saved: Saved, rows: Rows, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv of the kept rows, from `dout` of the kept rows: each [kept, heads, dim]."""
        if not dout.numel():
            dq, dk, dv = (x.new_zeros(rows.count, *x.shape[-2:]) for x in saved[:3])
            return dq, dk, dv
        with without_autocast(dout.device):
            inputs = dout.contiguous(), saved.q, *_listed(saved.k, saved.v), saved.out, saved.lse
            return self.own_kernels().backward(*inputs, self.of_queries(rows), self.scale, self.softcap, rows.index)

    def received(self, rows: Rows, q: Tensor, k: Tensor, lse: Tensor, weight: Tensor) -> Tensor:
        """For each key and KV head, the sum of its probabilities from the queries at `rows`, times their `weight`.

        That is the values' gradient where the output's is the weight.
        """
        with without_autocast(q.device):
            dout = (weight / weight.max().clamp(min=1e-30)).to(q.dtype)[:, None, None].expand_as(q).contiguous()
            q = q.contiguous()
            (keys,) = _listed(k)
            inputs = dout, q, keys, keys, q, lse.contiguous(), self.of_queries(rows)
            return self.own_kernels().backward(*inputs, self.scale, self.softcap)[2][..., 0].float().view(k.shape[:3])
