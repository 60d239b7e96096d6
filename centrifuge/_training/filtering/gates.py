"""The two ends of a layer that runs in parts. Between them, ordinary autograd runs on all rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime.sharding import map_rows
from centrifuge._training.filtering.choice import Choice
from centrifuge._training.filtering.replay.tape import refusals
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.packing.arguments import output_rows, rows_first


def _by_row(mask: Tensor, like: Tensor) -> Tensor:
    return mask.to(like.device).view(*mask.shape, *[1] * (like.dim() - 2))


class _Detached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: FilteredStep, name: str) -> Tensor:
        ctx.step = step
        ctx.label = name
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        audit = ctx.step.audit
        audit.kept(ctx.label)  # raises if no rows are chosen yet
        keep = ctx.step.choice.keep
        keep = keep & ctx.step.layout.packing.on(keep.device).present
        gradient = map_rows(gradient, 2, lambda x: x.where(_by_row(keep, x), 0))
        audit.mark_zero_outside(gradient)
        return gradient, None, None


def detached_where_dropped(x: Tensor, axis: int, step: FilteredStep, name: str) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    x = _Detached.apply(rows_first(x, axis), step, name)
    return x.movedim((0, 1), (axis, axis + 1)) if axis else x


class ExitOf(NamedTuple):
    name: str
    batch_axis: int
    own_outputs: int  # the rest are side outputs
    is_hooked: bool  # inside, and a hook may put a loss on any row


def _for_the_kept_rows(gradient: Tensor, choice: Choice) -> Tensor:
    """A loss on a side output covers all rows, so the kept ones stand in for the dropped."""
    assert choice.keep is not None
    rows = output_rows(gradient, choice.layout.shape)
    if choice.probability is not None:
        rows = rows / _by_row(choice.probability, rows)
    return rows.where(_by_row(choice.keep, rows), 0).to(gradient.dtype).view_as(gradient)


class Exit(torch.autograd.Function):
    """Settles and audits the rows, as a whole layer's node does."""

    @staticmethod
    def forward(ctx: Any, step: FilteredStep, layer: ExitOf, *outputs: Tensor) -> Any:
        ctx.centrifuge_step = step
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        step: FilteredStep = ctx.centrifuge_step
        layer: ExitOf = ctx.layer
        arrived = {number: gradient for number, gradient in enumerate(gradients) if gradient is not None}
        found = list(gradients)
        with refusals(layer.name):
            for number, gradient in arrived.items():
                if number < layer.own_outputs or number == min(arrived):
                    batch_axis = 0 if number else layer.batch_axis
                    rows = output_rows(rows_first(gradient, batch_axis), step.layout.shape)
                    step.audit.check(rows, layer.name, None, layer.is_hooked or max(arrived) >= layer.own_outputs)
                if number >= layer.own_outputs:
                    found[number] = _for_the_kept_rows(gradient, step.choice)
        return None, None, *found
