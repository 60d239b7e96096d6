"""The one autograd node of a layer, whose backward runs on the kept rows: by a plan, or else by a replay."""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.replay.call import Call
from centrifuge._training.replay.plan.lessons import Learnt
from centrifuge._training.replay.tape import Record, Records, refusals
from centrifuge._training.selection.step import Step


class Node(NamedTuple):
    name: str
    is_head: bool
    call: Call
    step: Step
    own_outputs: int  # the rest are side outputs
    plan: Learnt | None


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
            arrived = {i: node.call.output_rows(g) for i, g in enumerate(gradients) if g is not None}
            needed = ctx.needs_input_grad[3:]
            found = _backward(node, ctx.saved_tensors, ctx.layout, needed, arrived) if arrived else [None] * len(needed)
        return None, None, None, *found


def _backward(
    node: Node, saved: tuple[Tensor, ...], layout: list[Any], needed: tuple[bool, ...], arrived: dict[int, Tensor]
) -> list[Tensor | None]:
    call, step = node.call, node.step
    inputs, settle = saved[: len(call.axes)], step.audit.active_rows if node.is_head else step.audit.kept_rows
    for i, gradient in arrived.items():
        if i < node.own_outputs or i == min(arrived):
            rows = settle(gradient, node.name)
    if not rows.count:
        return [torch.zeros_like(x) if need else None for x, need in zip((*inputs, *call.trained), needed, strict=True)]

    call.check_parameters()
    seeds = {i: rows.gather(gradient) for i, gradient in arrived.items()}
    for i, seed in seeds.items():
        if i >= node.own_outputs and step.choice.probability is not None:
            # A loss on a side output covers all rows, so the kept ones stand in for the dropped.
            odds = rows.gather(step.choice.probability.to(seed.device))[:, None]
            seeds[i] = (seed.flatten(1) / odds).to(seed.dtype).view_as(seed)
    fits = not any([kept for _, _, kept, _ in layout]) or step.audit.saved_for(rows)
    if node.plan is not None and fits:
        attentions = [rest[0] for *_, rest in layout]
        found = iter(node.plan(call, rows, call.by_token(inputs), seeds, attentions, saved[len(inputs) :]))
    else:
        tensors = iter(saved[len(inputs) :])
        records = {key: Record(tuple(islice(tensors, m)), tuple(islice(tensors, n)), *r) for key, m, n, r in layout}
        records = records if fits else {key: record._replace(kept=()) for key, record in records.items()}
        found = iter(call.gradients(call.leaves(inputs, needed), records, rows, seeds))

    results: list[Tensor | None] = []
    for x, axis, need in zip(inputs, call.axes, needed, strict=False):
        dx = next(found) if need else None
        if dx is not None and axis is not None:
            dx = rows.scatter(dx)
            dx = dx if dx.shape == x.shape else dx.sum_to_size(x.shape)
            if not results and not node.is_head:
                step.audit.vouch(dx, rows)
        results.append(dx)
    return [*results, *found]
