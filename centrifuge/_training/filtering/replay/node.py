"""The one autograd node of a module's call, whose backward replays it on the kept rows."""

import enum
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._training.filtering.replay.replay import Replay
from centrifuge._training.filtering.replay.tape import Record, Records, refusals
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.ops.rows import Rows, refuse_second_derivative
from centrifuge._training.packing.arguments import output_rows
from centrifuge._training.packing.rows import Packing


class Role(enum.Enum):
    LAYER = enum.auto()  # its gradient settles which rows are kept, and is audited
    PART = enum.auto()  # of a layer that runs on the batch, whose gates do that
    HEAD = enum.auto()  # it takes the rows that have any gradient


class Finished(NamedTuple):
    """A call whose forward has run."""

    name: str
    role: Role
    replay: Replay
    step: FilteredStep
    packing: Packing | None  # of its rows. The head may have any
    own_outputs: int  # the rest are side outputs
    differentiable: list[bool]  # of each output


class FilteredBackward(torch.autograd.Function):
    """`sources` are the call's tensor arguments, and then the parameters that it has reached."""

    @staticmethod
    def forward(ctx: Any, call: Finished, records: Records, outputs: list[Tensor], *sources: Tensor) -> Any:
        inputs = sources[: len(call.replay.axes)]
        ctx.save_for_backward(*inputs, *[x for record in records.values() for x in record.tensors + record.kept])
        ctx.records = [(key, len(record.tensors), len(record.kept), record[2:]) for key, record in records.items()]
        ctx.call = call
        ctx.centrifuge_step = call.step
        ctx.set_materialize_grads(False)
        fresh = tuple(map(Tensor.detach, outputs))
        if constant := [y for y, is_so in zip(fresh, call.differentiable, strict=True) if not is_so]:
            ctx.mark_non_differentiable(*constant)
        return fresh

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        call: Finished = ctx.call
        needed = ctx.needs_input_grad[3:]
        with refusals(call.name):
            arrived = {i: output_rows(g, call.replay.shape) for i, g in enumerate(gradients) if g is not None}
            if not arrived:
                return (None,) * len(ctx.needs_input_grad)
            saved = iter(ctx.saved_tensors)
            inputs = list(islice(saved, len(call.replay.axes)))
            records = {
                key: Record(tuple(islice(saved, whole)), tuple(islice(saved, kept)), *rest)
                for key, whole, kept, rest in ctx.records
            }
            return None, None, None, *_gradients(call, inputs, needed, records, arrived)


def _rows(call: Finished, arrived: dict[int, Tensor]) -> Rows:
    audit = call.step.audit
    first = arrived[min(arrived)]
    if call.packing is None:
        return audit.active_rows(first, call.name)
    if call.role is Role.LAYER:
        has_side_loss = max(arrived) >= call.own_outputs
        for number, gradient in arrived.items():
            if number < call.own_outputs or gradient is first:
                audit.check(gradient, call.name, call.packing, everywhere=has_side_loss)
    return audit.kept(call.name).rows(first.device, call.packing)


def _seeds(call: Finished, arrived: dict[int, Tensor], rows: Rows) -> dict[int, Tensor]:
    """A loss on a side output covers all rows, so there the kept ones stand in for the dropped."""
    seeds = {number: rows.gather(x) for number, x in arrived.items()}
    probability = call.step.choice.probability
    if call.role is not Role.LAYER or call.packing is None or probability is None:
        return seeds
    for number, x in seeds.items():
        if number >= call.own_outputs:
            odds = rows.gather(call.packing.take(probability.to(x.device)))[:, None]
            seeds[number] = (x.flatten(1) / odds).to(x.dtype).view_as(x)
    return seeds


def _gradients(
    call: Finished, inputs: list[Tensor], needed: Sequence[bool], records: Records, arrived: dict[int, Tensor]
) -> list[Tensor | None]:
    replay = call.replay
    audit = call.step.audit
    rows = _rows(call, arrived)
    if not rows.count:
        sources = (*inputs, *replay.trained)
        return [torch.zeros_like(x) if need else None for x, need in zip(sources, needed, strict=True)]
    if any([record.kept for record in records.values()]) and not audit.has_saved():
        records = {key: record._replace(kept=()) for key, record in records.items()}
    found = iter(replay.gradients(inputs, needed, records, rows, _seeds(call, arrived, rows)))

    of_inputs: list[Tensor | None] = []
    for x, axis, need in zip(inputs, replay.axes, needed, strict=False):
        gradient = next(found) if need else None
        if gradient is not None and axis is not None:
            gradient = rows.scatter(gradient[0]).sum_to_size(x.shape)
            if not of_inputs and call.role is Role.LAYER:
                audit.mark_zero_outside(gradient)
        of_inputs.append(gradient)
    return [*of_inputs, *found]
