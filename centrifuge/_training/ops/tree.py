"""Attention on packed rows with exact gradients: the ops that autograd and `torch.compile` see."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.library import define, is_unobserved
from centrifuge._training.ops import spans_reference
from centrifuge._training.ops.passes import Attention
from centrifuge._training.ops.rows import by_autograd
from centrifuge._training.ops.sinks import sink_gradient, with_sinks
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels._derived import derived


def _kernels(q: Tensor, k: Tensor, has_sinks: bool, bounds: Tensor, ends: Tensor, *options: Any) -> Any:
    """The kernels that compute it, and the last arguments of their functions. All layers share the choice."""
    scale, softcap, backend = options
    spans = Spans(bounds, ends)
    kind = q.dtype, q.shape[1:], k.shape[1], has_sinks, *options
    kernels = derived(bounds, kind, lambda: Attention(spans, scale, softcap, backend).kernels(q, k, has_sinks))
    return kernels, (spans, scale, softcap)


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    kernels, rest = _kernels(q, k, sinks is not None, *options)
    with without_autocast(q.device):
        out, lse = kernels.forward(q.contiguous(), k.contiguous(), v.contiguous(), *rest)
        return with_sinks(out, lse, sinks)


def _gradients(*inputs: Any) -> tuple[Tensor, ...]:
    kernels, rest = _kernels(inputs[1], inputs[2], *inputs[6:])
    with without_autocast(inputs[0].device):
        return kernels.backward(*map(Tensor.contiguous, inputs[:6]), *rest)


_OPTIONS = "Tensor bounds, Tensor ends, float scale, float? softcap, str backend"
_FORWARD = define(
    "_tree_attention",
    f"(Tensor q, Tensor k, Tensor v, Tensor? sinks, {_OPTIONS}) -> (Tensor, Tensor)",
    _forward,
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))),
    capturable=False,
)
_GRADIENTS = define(
    "_tree_attention_gradients",
    f"(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, bool has_sinks, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)",
    _gradients,
    lambda dout, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]),
    capturable=False,
)


def _all_gradients(
    dout: Tensor, saved: Sequence[Any], options: Sequence[Any], needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Those of q, k, v and the sinks. `saved` is these four, and then the forward's two results."""
    q, k, v, sinks, out, lse = saved
    if torch.is_grad_enabled():  # for a second derivative
        bounds, ends, scale, softcap, _ = options

        def compute(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            return with_sinks(*spans_reference.forward(q, k, v, Spans(bounds, ends), scale, softcap), sinks)[0]

        return by_autograd(compute, (q, k, v, sinks), needed[:4], dout)
    gradients = _gradients if is_unobserved(dout) else _GRADIENTS
    dq, dk, dv = gradients(dout, q, k, v, out, lse, sinks is not None, *options)
    return dq, dk, dv, sink_gradient(sinks, out, lse, dout) if needed[3] else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, *inputs[4:6])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[6:]


def _backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, bounds, ends = ctx.saved_tensors
    options = bounds, ends, *ctx.options
    return *_all_gradients(dout, saved, options, ctx.needs_input_grad), *(None,) * len(options)


torch.library.register_autograd(_FORWARD, _backward, setup_context=_save)


def as_rows(x: Tensor) -> Tensor:
    """From SDPA's layout, [batch, heads, seq, dim], to [rows, heads, dim]."""
    return x.transpose(1, 2).flatten(0, 1)


def _as_sdpa(x: Tensor, batch: int) -> Tensor:
    """Inverse of `as_rows`."""
    rows, heads, dim = x.shape
    return x.view(batch, rows // batch, heads, dim).transpose(1, 2)


class _Direct(torch.autograd.Function):
    """The same op, around the dispatcher. It changes the layout itself, which spares autograd seven nodes."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: tuple[Any, ...]) -> Tensor:
        out, lse = _forward(as_rows(q), as_rows(k), as_rows(v), sinks, *options)
        out = out.view(q.shape[0], q.shape[2], *out.shape[1:]).detach()
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        saved = as_rows(q), as_rows(k), as_rows(v), sinks, out.flatten(0, 1), lse
        *found, dsinks = _all_gradients(dout.flatten(0, 1), saved, ctx.options, ctx.needs_input_grad)
        dq, dk, dv = [None if x is None else _as_sdpa(x, len(q)) for x in found]
        return dq, dk, dv, dsinks, None


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Spans,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """From SDPA's layout to [batch, seq, heads, dim]. `spans` counts the rows through the batch.

    Plain sequences go to SDPA.
    """
    batch, heads, seq, dim = q.shape
    has_flash = q.is_cpu or q.itemsize == 2  # or SDPA would hold all the scores
    if spans.sequences and has_flash and softcap is None and sinks is None and backend == "auto":
        if spans.sequences != batch:
            q, k, v = (as_rows(x).unflatten(0, (spans.sequences, -1)).transpose(1, 2) for x in (q, k, v))
        takes_groups = q.is_cpu or dim <= backends.LARGEST_FLASH_HEAD
        if not takes_groups:  # SDPA's one tiled kernel for such heads needs keys for each
            k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=takes_groups)
        return out.transpose(1, 2).reshape(batch, seq, heads, dim)
    options = spans.bounds, spans.ends, scale, softcap, backend
    if is_unobserved(q):
        return _Direct.apply(q, k, v, sinks, options)
    return _FORWARD(as_rows(q), as_rows(k), as_rows(v), sinks, *options)[0].unflatten(0, (batch, seq))
