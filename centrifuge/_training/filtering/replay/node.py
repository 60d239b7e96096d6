"""The one autograd node of a layer, whose backward runs on the kept rows: by a plan, or else by a replay."""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._training.filtering.replay.call import Call
from centrifuge._training.filtering.replay.plan.cache import CheckedPlan
from centrifuge._training.filtering.replay.tape import Record, Records, refusals
from centrifuge._training.filtering.step import Step
from centrifuge._training.ops.rows import Rows, refuse_second_derivative
from centrifuge._training.packing.arguments import output_rows
from centrifuge._training.packing.rows import Packing


class Node(NamedTuple):
    name: str
    is_part: bool
    call: Call
    step: Step
    own_outputs: int  # the rest are side outputs
    plan: CheckedPlan | None
    packing: Packing | None  # of its rows. The head may have any


class Filtered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, records: Records, outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(
            *sources[: len(node.call.axes)], *[x for r in records.values() for x in r.tensors + r.kept]
        )
        ctx.layout = [(key, len(r.tensors), len(r.kept), r[2:]) for key, r in records.items()]
        ctx.node, ctx.centrifuge_step = node, node.step
        ctx.set_materialize_grads(False)
        fresh = tuple(map(Tensor.detach, outputs))
        if constant := [new for new, y in zip(fresh, outputs, strict=True) if not y.requires_grad]:
            ctx.mark_non_differentiable(*constant)
        return fresh

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        node: Node = ctx.node
        with refusals(node.name):
            arrived = {i: output_rows(g, node.call.shape) for i, g in enumerate(gradients) if g is not None}
            needed = ctx.needs_input_grad[3:]
            found = _backward(ctx, needed, arrived) if arrived else [None] * len(needed)
        return None, None, None, *found


def _seeds(node: Node, arrived: dict[int, Tensor], rows: Rows) -> dict[int, Tensor]:
    seeds, probability = {i: rows.gather(x) for i, x in arrived.items()}, node.step.choice.probability
    for i, x in seeds.items():
        if i >= node.own_outputs and probability is not None and node.packing and not node.is_part:
            # A loss on a side output covers all rows, so the kept ones stand in for the dropped.
            odds = rows.gather(node.packing.take(probability.to(x.device)))[:, None]
            seeds[i] = (x.flatten(1) / odds).to(x.dtype).view_as(x)
    return seeds


def _rows(node: Node, arrived: dict[int, Tensor]) -> Rows:
    audit, first = node.step.audit, arrived[min(arrived)]
    if node.packing is None:
        return audit.active_rows(first, node.name)
    for i, gradient in () if node.is_part else arrived.items():
        if i < node.own_outputs or gradient is first:
            audit.check(gradient, node.name, node.packing, max(arrived) >= node.own_outputs)
    return audit.kept(node.name).rows(first.device, node.packing)


def _backward(ctx: Any, needed: tuple[bool, ...], arrived: dict[int, Tensor]) -> list[Tensor | None]:
    node, saved, layout = ctx.node, ctx.saved_tensors, ctx.layout
    call, audit, rows, inputs = node.call, node.step.audit, _rows(node, arrived), saved[: len(node.call.axes)]
    if not rows.count:
        return [torch.zeros_like(x) if need else None for x, need in zip((*inputs, *call.trained), needed, strict=True)]

    call.check_parameters()
    seeds, is_whole = _seeds(node, arrived, rows), 0 in arrived  # a side output alone may leave weights unreached
    fits = not any([count for _, _, count, _ in layout]) or audit.has_saved()
    if node.plan is not None and fits and is_whole:
        attentions = [rest[0] for *_, rest in layout]
        found = iter(node.plan(call, rows, call.by_token(inputs), seeds, attentions, saved[len(inputs) :]))
    else:
        tensors = iter(saved[len(inputs) :])
        records = {key: Record(tuple(islice(tensors, m)), tuple(islice(tensors, n)), *r) for key, m, n, r in layout}
        records = records if fits else {key: record._replace(kept=()) for key, record in records.items()}
        found = iter(call.gradients(call.leaves(inputs, needed), records, rows, seeds, is_whole))

    results: list[Tensor | None] = []
    for x, axis, need in zip(inputs, call.axes, needed, strict=False):
        if (dx := next(found) if need else None) is not None and axis is not None:
            dx = rows.scatter(dx).sum_to_size(x.shape)
            if not results and node.packing and not node.is_part:
                audit.mark_zero_outside(dx)
        results.append(dx)
    return [*results, *found]
