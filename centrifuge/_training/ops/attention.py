"""`filtered_attention`: validation and autograd."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs, check_mask, check_options
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import rows_in_backward
from centrifuge._training.ops.visibility import Visibility, document_starts


class _FilteredAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, keep: Tensor, attention: Attention) -> Tensor:
        saved = attention.forward(q, k, v)
        ctx.save_for_backward(keep, *saved)
        ctx.attention = attention
        return saved.out.transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        keep, *saved = ctx.saved_tensors
        rows = rows_in_backward(keep, ctx.attention.backend)
        if not dout.numel():
            return *(torch.zeros_like(x).transpose(1, 2) for x in saved[:3]), None, None
        gradients = ctx.attention.backward(Saved(*saved).on(rows), rows, rows.gather(dout.transpose(1, 2)))
        return *(rows.scatter(x).transpose(1, 2) for x in gradients), None, None


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    def wrong(rule: str) -> ValueError:
        return ValueError(f"{rule}; got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}")

    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape:
        raise wrong("q, k and v must be [batch, heads, seq, dim], with k and v alike")
    (batch, heads, seq, dim), kv_heads = q.shape, k.shape[1]
    if k.shape != (batch, kv_heads, seq, dim) or not dim:
        raise wrong("q, k and v must share their batch, seq and a non-zero dim (self-attention)")
    if not kv_heads or heads % kv_heads:
        raise wrong("the heads of q must be a multiple of the heads of k and v")
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must share one floating dtype; got {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device; got {q.device}, {k.device} and {v.device}")


def visibility_of(keep: Tensor, window: int | None, key_mask: Tensor | None, documents: Tensor | None) -> Visibility:
    first, (batch, seq) = None, keep.shape
    if key_mask is not None:
        key_mask = check_mask("key_mask", key_mask, keep.shape).to(keep.device, copy=True)
    if documents is not None:
        if documents.shape != keep.shape:
            raise ValueError(f"documents must have shape {[batch, seq]}; got {list(documents.shape)}")
        if keep.numel():
            first = document_starts(F.pad(documents[:, 1:] != documents[:, :-1], (1, 0)).to(keep.device))
    if window is not None and window < seq:
        start = (torch.arange(seq, device=keep.device) - window + 1).clamp(min=0).expand(batch, seq)
        first = start if first is None else torch.maximum(first, start)
    return Visibility(first, key_mask)


@torch.compiler.disable
def filtered_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    documents: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention with a dense forward and a backward on the kept rows alone.

    A kept query gets its exact gradient, over all the keys that it saw. A kept key and value get
    gradient from the kept queries. Dropped rows get none, and pass none on.

    Args:
        q: [batch, heads, seq, dim].
        k, v: [batch, kv_heads, seq, dim], where kv_heads divides heads.
        keep: [batch, seq] bool.
        scale: multiplies the scores; 1/sqrt(dim) by default.
        window: a row sees this many keys, its own included.
        softcap: scores become `softcap * tanh(score / softcap)`.
        key_mask: [batch, seq] bool, False for padding. A row that sees no key gives zeros.
        documents: [batch, seq] ids. Each run of one id is a document, which sees only itself.
        backend: "auto", "cpu", "triton" or "reference".
    """
    q, k, v = autocast_inputs(q, k, v)
    check_inputs(q, k, v)
    check_options(scale, window, softcap)
    keep = check_mask("keep", keep, (q.shape[0], q.shape[2])).to(q.device)
    attention = Attention(
        visibility_of(keep, window, key_mask, documents),
        q.shape[-1] ** -0.5 if scale is None else scale,
        softcap,
        backends.choose(backend, q.device, q.dtype, q.shape[-1]),
    )
    return _FilteredAttention.apply(q, k, v, keep, attention)
