"""Attention under `Spans` in plain PyTorch: the contract that every back end implements.

`q`, `out` and `dout` are [queries, heads, dim], `k` and `v` are [keys, kv_heads, dim], and `lse` is [queries, heads];
all are contiguous. A query that sees nothing has output 0 and `lse` -inf.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from centrifuge._training.ops.visibility import Spans

_QUERIES_AT_ONCE = 256


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[rows, heads, dim] as [kv_heads, group, rows, dim], in at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).transpose(0, 1).unflatten(0, (kv_heads, -1))


def _by_row(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1).contiguous()


def _bands(
    q: Tensor, k: Tensor, spans: Spans, scale: float, softcap: float | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Some queries, the keys within their bounds, the scores, and which of those count."""
    for start in range(0, q.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, min(start + _QUERIES_AT_ONCE, q.shape[2]))
        first, stop = spans.bounds[:, rows, None]
        keys = slice(int(first.min()), int(stop.max()))
        i, j = (torch.arange(x.start, x.stop, device=q.device) for x in (rows, keys))
        scores = q[:, :, rows] @ k[:, :, keys].mT * scale
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        yield rows, keys, scores, (first <= j) & (j < stop) & (i[:, None] < spans.ends[keys])


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Autograd can differentiate it any number of times."""
    dtype = q.dtype
    outs = []
    lses = []
    q, k, v = (_grouped(x, k.shape[1]) for x in (q, k, v))
    for _, keys, scores, visible in _bands(q, k, spans, scale, softcap):
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
        lses.append(scores.logsumexp(-1).masked_fill(~visible.any(1), -torch.inf))
        outs.append((scores.softmax(-1) * visible) @ v[:, :, keys])
    return _by_row(torch.cat(outs, 2)).to(dtype), _by_row(torch.cat(lses, 2))


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Spans,
    scale: float,
    softcap: float | None,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq over all keys; and dk and dv of the keys at the rising index `kept`, or of all."""
    dtype = q.dtype
    dout, q, k, v, out, lse = (_grouped(x, k.shape[1]) for x in (dout, q, k, v, out, lse[..., None]))
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    delta = (dout * out).sum(-1, keepdim=True)
    for rows, keys, scores, visible in _bands(q, k, spans, scale, softcap):
        p = torch.where(visible, (scores - lse[:, :, rows]).exp(), 0)
        ds = p * (dout[:, :, rows] @ v[:, :, keys].mT - delta[:, :, rows]) * scale
        if softcap is not None:
            ds *= 1 - (scores / softcap) ** 2
        dq[:, :, rows] = ds @ k[:, :, keys]
        dk[:, :, keys] += (ds.mT @ q[:, :, rows]).sum(1, keepdim=True)
        dv[:, :, keys] += (p.mT @ dout[:, :, rows]).sum(1, keepdim=True)
    dk, dv = (x if kept is None else x[:, :, kept] for x in (dk, dv))
    return _by_row(dq).to(dtype), _by_row(dk).to(dtype), _by_row(dv).to(dtype)
