"""Ops whose output is already known: no work in the forward, the usual work in the backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.private import TorchDispatchMode
from centrifuge._training.ops.linear import linear_gradients
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.sinks import sink_gradient


class RecordedLinear(torch.autograd.Function):
    """`known` is a list with the output in it, so that autograd takes that for a fresh tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, known: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return known[0].detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *linear_gradients(dy, x, weight, ctx.needs_input_grad), None


class RecordedGroupedMM(TorchDispatchMode):
    """Answers below autograd, which so keeps PyTorch's own backward with its layout rules."""

    def __init__(self, known: Tensor) -> None:
        super().__init__()
        self.known = known

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.known if func is private.GROUPED_MM.default else func(*args, **(kwargs or {}))


class RecordedAttention(torch.autograd.Function):
    """q, k and v are the kept rows, [1, heads, kept, dim]; their values are taken from `saved`.

    With `rows` None they are all rows, in the forward, whose graph is searched but never run.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        attention: Attention,
        saved: Saved,
        rows: Rows | None,
    ) -> Tensor:
        if rows is None:
            ctx.save_for_backward(q)
            return saved.out.detach()
        ctx.save_for_backward(sinks)
        ctx.call = attention, saved, rows
        return saved.out[None].detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (sinks,) = ctx.saved_tensors
        attention, saved, rows = ctx.call
        gradients = attention.backward(saved, rows, dout[0])
        dsinks = sink_gradient(sinks, saved.out, saved.lse, dout[0]) if ctx.needs_input_grad[3] else None
        return *(x.transpose(0, 1)[None] for x in gradients), dsinks, None, None, None
