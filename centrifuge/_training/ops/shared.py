"""`shared_attention`: validation and autograd."""

from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs, check_options
from centrifuge._training.ops.attention import check_inputs, visibility_of
from centrifuge._training.ops.packing import Packing
from centrifuge._training.ops.passes import Attention, Saved, sink_gradient
from centrifuge._training.ops.rows import Rows, refuse_second_derivative


class _SharedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, attention: Attention) -> Tensor:
        saved = attention.forward(q, k, v, sinks)
        ctx.save_for_backward(sinks, *saved)
        ctx.attention = attention
        return saved.out[0].detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        sinks, *tensors = ctx.saved_tensors
        rows = Rows(dout.new_ones(1, len(dout), dtype=torch.bool), ctx.attention.backend, len(dout))
        saved = Saved(*tensors).on(rows)
        gradients = (x.transpose(0, 1)[None] for x in ctx.attention.backward(saved, rows, dout))
        return *gradients, sink_gradient(sinks, saved, dout) if ctx.needs_input_grad[3] else None, None


def _packing(index: Tensor, count: int, backend: str) -> Packing:
    if not isinstance(index, Tensor) or index.dim() != 2 or index.dtype not in (torch.int32, torch.int64):
        raise TypeError("index must be an int32 or int64 tensor [batch, seq], with -1 for padding")
    flat = index.flatten().long()
    place, newest = torch.arange(len(flat), device=flat.device), torch.cat((flat.new_full((1,), -1), flat)).cummax(0)[0]
    is_first = newest.diff() == 1
    faults = (flat < -1).sum() + (newest.diff() > 1).sum() + (newest[-1] != count - 1)
    wrong, real = torch.stack((faults, (flat >= 0).sum())).tolist()
    if wrong or not count:
        raise ValueError(f"index must name each of the {count} rows of q, first in the order 0, 1, 2..., or hold -1")
    rows = Rows(is_first.view(index.shape), backend, count)
    return Packing(torch.where(flat < 0, place, rows.index[flat]).view(index.shape), rows, real - count)


@torch.compiler.disable
def shared_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    documents: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention for a batch whose sequences share rows, such as a prompt. Each distinct row attends once.

    It does so from its first place. Its key and value stand at all of its places, and get the sum of their gradients.

    Args:
        q: [rows, heads, dim], the distinct rows, in the order in which they first appear.
        k, v: [rows, kv_heads, dim], where kv_heads divides heads.
        index: [batch, seq], the row at each place, or -1 for padding.
        sinks: [heads], logits that take weight and have no value.

    The other arguments are those of `filtered_attention`.
    """
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(f"q, k and v must be [rows, heads, dim]; got {[list(x.shape) for x in (q, k, v)]}")
    q, k, v = (x.transpose(0, 1)[None] for x in autocast_inputs(q, k, v))
    check_inputs(q, k, v)
    check_options(scale, window, softcap)
    if sinks is not None and (sinks.shape, sinks.device) != (q.shape[1:2], q.device):
        raise ValueError(f"sinks must be [{q.shape[1]}] on {q.device}; got {list(sinks.shape)} on {sinks.device}")
    backend = backends.choose(backend, q.device, q.dtype, q.shape[3])
    packing = _packing(index, q.shape[2], backend).on(q.device)
    seen = packing.seen(visibility_of(packing.present, window, packing.present, documents))
    attention = Attention(seen, q.shape[3] ** -0.5 if scale is None else scale, softcap, backend)
    return _SharedAttention.apply(q, k, v, sinks, attention)
