"""The two ends of a layer that runs in parts. Between them, ordinary autograd runs on all rows."""

from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime.sharding import map_rows
from centrifuge._training.filtering.replay.tape import refusals
from centrifuge._training.filtering.step import Step
from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.packing.arguments import output_rows, rows_first


def _by_row(mask: Tensor, like: Tensor) -> Tensor:
    return mask.to(like.device).view(*mask.shape, *[1] * (like.dim() - 2))


class _Detached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Step, name: str) -> Tensor:
        ctx.step, ctx.label = step, name
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        audit, keep = ctx.step.audit, ctx.step.choice.keep
        audit.kept(ctx.label)
        keep = keep & ctx.step.layout.packing.on(keep.device).present
        gradient = map_rows(gradient, 2, lambda x: x.where(_by_row(keep, x), 0))
        audit.mark_zero_outside(gradient)
        return gradient, None, None


def detached_where_dropped(x: Tensor, axis: int, step: Step, name: str) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    x = _Detached.apply(rows_first(x, axis), step, name)
    return x.movedim((0, 1), (axis, axis + 1)) if axis else x


class Exit(torch.autograd.Function):
    """Settles and audits the rows, as a whole layer's node does. The outputs after the first `own` are side outputs."""

    @staticmethod
    def forward(ctx: Any, step: Step, name: str, axis: int, own: int, hooked: bool, *outputs: Tensor) -> Any:
        ctx.centrifuge_step, ctx.settings = step, (name, axis, own, hooked)
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        step, (name, axis, own, hooked), found = ctx.centrifuge_step, ctx.settings, list(gradients)
        arrived = {i: g for i, g in enumerate(gradients) if g is not None}
        with refusals(name):
            for i, gradient in arrived.items():
                rows = output_rows(gradient if i else rows_first(gradient, axis), step.layout.shape)
                if i < own or i == min(arrived):
                    step.audit.check(rows, name, None, hooked or max(arrived) >= own)
                if i >= own:  # a loss on a side output covers all rows, so the kept ones stand in for the dropped
                    odds = step.choice.probability
                    rows = rows if odds is None else rows / _by_row(odds, rows)
                    found[i] = rows.where(_by_row(step.choice.keep, rows), 0).to(gradient.dtype).view_as(gradient)
        return None, None, None, None, None, *found
