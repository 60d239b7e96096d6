"""Attention on packed rows with exact gradients: the ops that autograd and `torch.compile` see."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.library import define, is_unobserved
from centrifuge._training.ops import spans_reference
from centrifuge._training.ops.passes import Attention, sink_gradient, with_sinks
from centrifuge._training.ops.rows import by_autograd
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels._derived import derived


def _kernels(q: Tensor, bounds: Tensor, ends: Tensor, scale: float, softcap: float | None, backend: str) -> Any:
    """The module that computes it, and the last arguments of its functions. All layers share the choice."""
    spans = Spans(bounds, ends)

    def choose() -> Any:
        return Attention(spans, scale, softcap, backends.choose(backend, q.device, q.dtype, q.shape[2])).kernels(q)

    return derived(bounds, (q.dtype, q.shape[2], scale, softcap, backend), choose), (spans, scale, softcap)


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    kernels, rest = _kernels(q, *options)
    with without_autocast(q.device):
        out, lse = kernels.forward(q.contiguous(), k.contiguous(), v.contiguous(), *rest)
        return with_sinks(out, lse, sinks)


def _gradients(*inputs: Any) -> tuple[Tensor, ...]:
    kernels, rest = _kernels(inputs[1], *inputs[6:])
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
    f"(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _gradients,
    lambda dout, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]),
    capturable=False,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[6:]


def _backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, bounds, ends, out, lse = ctx.saved_tensors
    if torch.is_grad_enabled():  # for a second derivative

        def compute(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            return with_sinks(*spans_reference.forward(q, k, v, Spans(bounds, ends), *ctx.options[:2]), sinks)[0]

        return *by_autograd(compute, (q, k, v, sinks), ctx.needs_input_grad[:4], dout), *(None,) * 5
    found = (_gradients if is_unobserved(dout) else _GRADIENTS)(dout, q, k, v, out, lse, bounds, ends, *ctx.options)
    return *found, sink_gradient(sinks, out, lse, dout) if ctx.needs_input_grad[3] else None, *(None,) * 5


torch.library.register_autograd(_FORWARD, _backward, setup_context=_save)


class _Direct(torch.autograd.Function):
    """The same op, around the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save(ctx, inputs, output := _forward(*inputs))
        return output

    backward = staticmethod(_backward)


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
    """q and the result are [rows, heads, dim], and k and v [rows, kv_heads, dim]. Plain sequences go to SDPA."""
    has_flash = q.is_cpu or q.itemsize == 2  # or SDPA would hold all the scores
    if spans.sequences and has_flash and softcap is None and sinks is None and backend == "auto":
        q, k, v = (x.unflatten(0, (spans.sequences, -1)).transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)
    attend = _Direct.apply if is_unobserved(q) else _FORWARD
    return attend(q, k, v, sinks, spans.bounds, spans.ends, scale, softcap, backend)[0]
