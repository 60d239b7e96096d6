"""The dense forward and the filtered backward of attention, over any back end."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import without_autocast
from centrifuge._training.ops import libraries, spans_cpu, spans_reference
from centrifuge._training.ops.rows import Rows, gather
from centrifuge._training.ops.visibility import Visibility


class Saved(NamedTuple):
    """All rows, as [batch, seq, heads, ...]. For the backward, q, out and lse are the kept rows, [kept, heads, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor

    def on(self, rows: Rows) -> Saved:
        return Saved(rows.gather(self.q), self.k, self.v, rows.gather(self.out), rows.gather(self.lse))


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    if sinks is None:
        return out, lse
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype), torch.logaddexp(lse, sinks)


@dataclass(frozen=True)
class Attention:
    visibility: Visibility
    scale: float
    softcap: float | None
    backend: str

    def _kernels(self) -> ModuleType:
        if self.backend == "triton":
            from centrifuge.kernels.training import _attention

            return _attention
        return spans_cpu if self.backend == "cpu" else spans_reference

    def library(self, q: Tensor, k: Tensor, v: Tensor) -> str | None:
        """The library whose kernel does the forward, if any can."""
        if self.backend != backends.native_to(q.device) or self.softcap is not None or self.scale <= 0:
            return None
        if self.visibility.is_plain:
            return libraries.provider(q, k, v, self.scale)
        varlen = libraries.varlen_provider(q)
        return varlen if varlen and self.visibility.runs(q.shape[0], q.shape[2], q.device) else None

    def _forward_by_runs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """q, k and v are [batch, seq, heads, dim]. A padded row sees other keys than its run, so it is done again."""
        runs = self.visibility.runs(q.shape[0], q.shape[1], q.device)
        assert runs is not None
        flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out, lse = libraries.varlen_forward(*flat, runs.boundaries, runs.longest, self.scale)
        if len(runs.padding):
            inputs = gather(q, runs.padding, self.backend), flat[1].contiguous(), flat[2].contiguous()
            out[runs.padding], lse[runs.padding] = self._kernels().forward(*inputs, runs.spans, self.scale, None)
        return out, lse

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Saved:
        """q, k and v in SDPA's layout. `sinks` [heads] are logits that only swell the softmax's sum."""
        with torch.no_grad(), without_autocast(q.device):
            by_row = [x.detach().transpose(1, 2) for x in (q, k, v)]
            shape = by_row[0].shape
            if not q.numel():
                out, lse = q.new_zeros(shape), q.new_zeros(shape[:3])
            elif (library := self.library(q, k, v)) and self.visibility.is_plain:
                out, lse = libraries.forward(library, q, k, v, self.scale)
            else:
                if library:
                    out, lse = self._forward_by_runs(*by_row)
                else:
                    out, lse = self._own_forward(by_row[0].flatten(0, 1), by_row[1], by_row[2])
                out, lse = out.view(shape), lse.view(shape[:3])
            return Saved(by_row[0], by_row[1], by_row[2], *_with_sinks(out, lse, sinks))

    def forward_on(self, rows: Rows, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Saved:
        """The forward of the kept rows alone: q [kept, heads, dim] against k and v [batch, seq, heads, dim]."""
        with torch.no_grad(), without_autocast(q.device):
            q = q.detach().contiguous()
            return Saved(q, k, v, *_with_sinks(*self._own_forward(q, k, v, rows), sinks))

    def _own_forward(self, q: Tensor, k: Tensor, v: Tensor, rows: Rows | None = None) -> tuple[Tensor, Tensor]:
        order, spans = self.visibility.forward_spans(k.shape[0], k.shape[1], q.device, rows)
        k, v = (x.flatten(0, 1).contiguous() if order is None else gather(x, order, self.backend) for x in (k, v))
        return self._kernels().forward(q.contiguous(), k, v, spans, self.scale, self.softcap)

    def backward(self, saved: Saved, rows: Rows, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv of the kept rows, from `dout` of the kept rows: each [kept, heads, dim]."""
        if not dout.numel():
            dq, dk, dv = (x.new_zeros(rows.count, *x.shape[-2:]) for x in saved[:3])
            return dq, dk, dv
        with without_autocast(dout.device):
            order, spans, kept = self.visibility.backward_spans(rows)
            q, out, lse = saved.q, saved.out, saved.lse
            k, v = (gather(x, order, self.backend) for x in (saved.k, saved.v))
            inputs = dout.contiguous(), q, k, v, out, lse, spans
            dq, dk, dv = self._kernels().backward(*inputs, self.scale, self.softcap, kept)
            return dq, self.visibility.by_row(dk, rows, self.backend), self.visibility.by_row(dv, rows, self.backend)

    def received(self, rows: Rows, q: Tensor, k: Tensor, lse: Tensor, weight: Tensor) -> Tensor:
        """For each key and KV head, the sum of its probabilities from the queries at `rows`, times their `weight`.

        That is the values' gradient where the output's is the weight.
        """
        with without_autocast(q.device):
            order, spans = self.visibility.forward_spans(k.shape[0], k.shape[1], q.device, rows)
            keys = k.flatten(0, 1).contiguous() if order is None else gather(k, order, self.backend)
            dout = (weight / weight.max().clamp(min=1e-30)).to(q.dtype)[:, None, None].expand_as(q).contiguous()
            spans, q = torch.cat((spans, torch.full_like(spans, len(keys)))), q.contiguous()
            inputs = dout, q, keys, keys, q, lse.contiguous(), spans
            found = self._kernels().backward(*inputs, self.scale, self.softcap, len(keys))[2][..., 0].float()
            if order is not None:
                found = found.new_zeros(k.shape[0] * k.shape[1], k.shape[2]).index_add_(0, order, found)
            return found.view(k.shape[:3])


def sink_gradient(sinks: Tensor, saved: Saved, dout: Tensor) -> Tensor:
    delta = (dout.to(saved.lse.dtype) * saved.out).sum(-1)
    return -((sinks - saved.lse).exp() * delta).sum(0)
