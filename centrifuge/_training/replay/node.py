"""The one autograd node of a layer, whose backward runs on the kept rows: by a plan, or else by a replay."""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._training.ops.packing import Packing
from centrifuge._training.ops.rows import Rows, refuse_second_derivative
from centrifuge._training.replay.call import Call, output_rows
from centrifuge._training.replay.plan.lessons import Learnt
from centrifuge._training.replay.tape import Record, Records, refusals
from centrifuge._training.selection.step import Step


class Node(NamedTuple):
    name: str
    is_head: bool
    is_part: bool
    call: Call
    step: Step
    own_outputs: int  # the rest are side outputs
    plan: Learnt | None
    packing: Packing | None  # that the call's rows follow. The node's own inputs and outputs are the whole batch's


def expanded(outputs: list[Tensor], packing: Packing | None) -> list[Tensor]:
    """A call's outputs for the whole batch, cut off from its graph."""
    if packing is None:
        return list(map(Tensor.detach, outputs))
    shape = 1, packing.rows.count
    whole = [packing.expand(output_rows(y.detach(), shape)[0]) for y in outputs]
    return [(x if x.dim() == y.dim() else x.flatten(0, 1)).detach() for x, y in zip(whole, outputs, strict=True)]


class Filtered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, node: Node, records: Records, inputs: list[Tensor], outputs: list[Tensor], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs, *[x for r in records.values() for x in r.tensors + r.kept])
        ctx.layout = [(key, len(r.tensors), len(r.kept), r[2:]) for key, r in records.items()]
        ctx.node, ctx.centrifuge_step = node, node.step
        ctx.set_materialize_grads(False)
        ctx.shapes = [x.shape for x in sources[: len(inputs)]]
        fresh = tuple(expanded(outputs, node.packing))
        if constant := [new for new, y in zip(fresh, outputs, strict=True) if not y.requires_grad]:
            ctx.mark_non_differentiable(*constant)
        return fresh

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        node: Node = ctx.node
        shape = tuple(node.packing.first.shape) if node.packing else node.call.shape
        with refusals(node.name):
            arrived = {i: output_rows(g, shape) for i, g in enumerate(gradients) if g is not None}
            needed = ctx.needs_input_grad[4:]
            found = _backward(ctx, needed, arrived) if arrived else [None] * len(needed)
        return None, None, None, None, *found


def _seeds(node: Node, arrived: dict[int, Tensor], kept: Rows, rows: Rows) -> dict[int, Tensor]:
    seeds, probability = {}, node.step.choice.probability
    for i, gradient in arrived.items():
        if node.packing and kept.merged and not node.step.audit.is_vouched(gradient, kept):
            seeds[i] = rows.gather(node.packing.total(gradient)[None])
        else:
            seeds[i] = kept.gather(gradient)
        if i >= node.own_outputs and probability is not None and not node.is_part:
            # A loss on a side output covers all rows, so the kept ones stand in for the dropped.
            odds = kept.gather(probability.to(gradient.device))[:, None]
            seeds[i] = (seeds[i].flatten(1) / odds).to(gradient.dtype).view_as(seeds[i])
    return seeds


def _backward(ctx: Any, needed: tuple[bool, ...], arrived: dict[int, Tensor]) -> list[Tensor | None]:
    node, saved, layout = ctx.node, ctx.saved_tensors, ctx.layout
    call, step, packing = node.call, node.step, node.packing
    inputs, everywhere = saved[: len(call.axes)], max(arrived) >= node.own_outputs
    for i, gradient in arrived.items():
        if node.is_head:
            kept = step.audit.active_rows(gradient, node.name)
        elif node.is_part:
            kept = step.audit.settled_rows(gradient.device, packing is not None, node.name)
        elif i < node.own_outputs or i == min(arrived):
            kept = step.audit.kept_rows(gradient, node.name, packing is not None, everywhere)
    if not kept.count:
        like = zip((*inputs, *call.trained), (*ctx.shapes, *(None for _ in call.trained)), needed, strict=True)
        return [
            (torch.zeros_like(x) if not packing or s is None else x.new_zeros(s)) if n else None for x, s, n in like
        ]

    call.check_parameters()
    rows = packing.replayed(kept) if packing else kept
    seeds = _seeds(node, arrived, kept, rows)
    fits = not any([count for _, _, count, _ in layout]) or step.audit.has_saved()
    if node.plan is not None and fits:
        attentions = [rest[0] for *_, rest in layout]
        found = iter(node.plan(call, rows, call.by_token(inputs), seeds, attentions, saved[len(inputs) :]))
    else:
        tensors = iter(saved[len(inputs) :])
        records = {key: Record(tuple(islice(tensors, m)), tuple(islice(tensors, n)), *r) for key, m, n, r in layout}
        records = records if fits else {key: record._replace(kept=()) for key, record in records.items()}
        found = iter(call.gradients(call.leaves(inputs, needed), records, rows, seeds))

    results: list[Tensor | None] = []
    for shape, axis, need in zip(ctx.shapes, call.axes, needed, strict=False):
        dx = next(found) if need else None
        if dx is not None and axis is not None:
            dx = kept.scatter(dx)
            dx = dx if dx.shape == shape else dx.sum_to_size(shape)
            if not results and not (node.is_head or node.is_part):
                step.audit.vouch(dx, kept)
        results.append(dx)
    return [*results, *found]
