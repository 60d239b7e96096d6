"""Attention over key spans in plain PyTorch: the contract that every back end implements.

The batch is one packed sequence. `q`, `out` and `dout` are [queries, heads, dim], `k` and `v` are
[keys, kv_heads, dim], and `lse` is [queries, heads]; all are contiguous. `spans` is int32, and
query i sees the keys `spans[0, i] <= j < spans[1, i]`. In the backward these are the kept keys,
which come first in `k`, and `spans[2:]` gives the dropped keys in the same way. No row of `spans`
ever decreases. A query that sees nothing has output 0 and `lse` -inf.
"""

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 256


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[rows, heads, dim] as [kv_heads, group, rows, dim], in at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).transpose(0, 1).unflatten(0, (kv_heads, -1))


def _packed(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1).contiguous()


def _scores(q: Tensor, k: Tensor, span: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, Tensor, slice]:
    """The scores against the keys that any of these queries sees, which of them count, and those keys."""
    keys = slice(int(span[0, 0]), int(span[1, -1]))
    index = torch.arange(keys.start, keys.stop, device=q.device)
    scores = q @ k[:, :, keys].mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    return scores, (span[0, :, None] <= index) & (index < span[1, :, None]), keys


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    q, k, v = (_grouped(x, k.shape[1]) for x in (q, k, v))
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1])
    for start in range(0, q.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        scores, visible, keys = _scores(q[:, :, rows], k, spans[:, rows], scale, softcap)
        lse[:, :, rows] = scores.masked_fill(~visible, -torch.inf).logsumexp(-1)
        out[:, :, rows] = torch.where(visible, (scores - lse[:, :, rows, None]).exp(), 0) @ v[:, :, keys]
    return _packed(out).to(dtype), _packed(lse)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Tensor,
    scale: float,
    softcap: float | None,
    kept: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, and dk and dv of the first `kept` keys; those that are in no kept span get zeros."""
    dtype, queries = q.dtype, len(q)
    dout, q, k, v, out, lse = (_grouped(x, k.shape[1]) for x in (dout, q, k, v, out, lse[..., None]))
    dq, dk, dv = map(torch.zeros_like, (q, k[:, :, :kept], v[:, :, :kept]))
    delta = (dout * out).sum(-1, keepdim=True)
    for start in range(0, queries, _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        for is_kept, span in ((True, spans[:2, rows]), (False, spans[2:, rows])):
            scores, visible, keys = _scores(q[:, :, rows], k, span, scale, softcap)
            p = torch.where(visible, (scores - lse[:, :, rows]).exp(), 0)
            ds = p * (dout[:, :, rows] @ v[:, :, keys].mT - delta[:, :, rows]) * scale
            if softcap is not None:
                ds *= 1 - (scores / softcap) ** 2
            dq[:, :, rows] += ds @ k[:, :, keys]
            if is_kept:
                dk[:, :, keys] += (ds.mT @ q[:, :, rows]).sum(1, keepdim=True)
                dv[:, :, keys] += (p.mT @ dout[:, :, rows]).sum(1, keepdim=True)
    return _packed(dq).to(dtype), _packed(dk).to(dtype), _packed(dv).to(dtype)
