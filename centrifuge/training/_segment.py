"""Makes a layer one autograd node, whose backward replays the layer on the kept rows."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from centrifuge.ops import _backends
from centrifuge.training import _guard
from centrifuge.training._replay import Call, Forward, tensors_in
from centrifuge.training._step import Step, walk
from centrifuge.training._tape import Record, Recorder, ReplayError, refusals

_RECHECK_FACTOR = 8


@dataclass
class Segment:
    """A decoder layer or the head, and what has been learnt about it."""

    name: str
    is_head: bool = False
    _overwritten: set[Hashable] = field(default_factory=set)
    _calls: int = 0
    _next_check: int = 1
    _longest: int = 0
    _parameter_count: int = 0

    def _refuse_inner_gradient(self, _: object) -> NoReturn:
        raise NotImplementedError(
            f"Gradient reached a tensor from inside {self.name}, whose activations Centrifuge does not keep. "
            "Take the loss from the layer's output, or call centrifuge.unpatch(model)."
        )

    def _guard(self, call: Call, inputs: list[Tensor], outputs: list[Tensor], tape: Recorder, step: Step) -> None:
        """On calls 1, 8, 64..., as a branch may start at zero; on new lengths; and on new adapters."""
        self._calls += 1
        if (
            self._calls >= self._next_check
            or call.shape[1] > self._longest
            or len(call.trained) != self._parameter_count
        ):
            backend = _backends.choose(step.settings.backend, outputs[0].device, torch.float32)
            _guard.check(call, inputs, outputs, tape.records, backend)
            self._longest, self._parameter_count = max(self._longest, call.shape[1]), len(call.trained)
            while self._next_check <= self._calls:
                self._next_check *= _RECHECK_FACTOR

    def _drop_overwritten(self, records: dict[Hashable, Record]) -> None:
        for key, record in records.items():
            if record.was_overwritten():
                if not record.is_gemm:
                    raise ReplayError("it changes the inputs or the output of its attention in place")
                record.tensors = ()  # computed again this once, and copied from now on
                self._overwritten.add(key)

    def run(
        self, module: nn.Module, forward: Forward, args: Any, kwargs: Any, step: Step, recompute: bool = False
    ) -> tuple[Any, Any]:
        """The dense forward pass. With `recompute`, GEMM outputs are not kept for the backward."""
        inputs = tensors_in((args, kwargs))
        hidden, versions = inputs[0], [x._version for x in inputs]
        call = Call(module, forward, (args, kwargs), hidden)
        if not hidden.numel() or not any(x.requires_grad for x in (*inputs, *call.parameters)):
            return forward(*args, **kwargs)
        with refusals(self.name):
            if any(hasattr(x, "placements") for x in (hidden, *call.parameters)):
                raise ReplayError("it computes on DTensors, and tensor parallelism is not supported; use DDP or FSDP2")
            # Gradients stay enabled, as layers take other paths without them, but nothing is saved.
            with (
                torch.autograd.graph.saved_tensors_hooks(lambda _: None, self._refuse_inner_gradient),
                Recorder(call.shape, call.numbering({}), self._overwritten) as tape,
            ):
                result = forward(*args, **kwargs)
            if versions != [x._version for x in inputs]:
                raise ReplayError("it changes its input in place")
            outputs = tensors_in(result)
            call.trained = _reached_parameters(outputs, inputs, call.parameters)
            call.constants = tape.constants
            self._drop_overwritten(tape.records)
            self._guard(call, inputs, outputs, tape, step)
        _trim(tape.records, outputs, recompute)
        node = _Node(self, call, step, len(inputs), len(tensors_in(result[0])))
        fresh = iter(_Filtered.apply(node, tape.records, outputs, *inputs, *call.trained))
        return pytree.tree_map_only(Tensor, lambda _: next(fresh), result)


def _reached_parameters(outputs: list[Tensor], inputs: list[Tensor], parameters: list[Any]) -> list[Tensor]:
    """Leaves out unused parameters, which keep `grad=None`. Refuses a source that the replay would miss."""
    edges = {id(x): torch.autograd.graph.get_gradient_edge(x).node for x in (*inputs, *parameters) if x.requires_grad}
    known = set(edges.values())
    nodes = set(walk([y.grad_fn for y in outputs], known.__contains__))
    if any(hasattr(node, "variable") for node in nodes - known):
        raise ReplayError("it uses a trainable tensor that is neither its argument nor its own parameter")
    return [p for p in parameters if edges.get(id(p)) in nodes]


def _trim(records: dict[Hashable, Record], outputs: list[Tensor], recompute: bool) -> None:
    for record in records.values():
        if not record.is_gemm or not record.tensors:
            continue
        if recompute:
            record.tensors = ()
        elif len(outputs) == 1 and not record.routed and record.tensors[0].is_set_to(outputs[0]):
            record.tensors, record.unread = (outputs[0].new_zeros(()),), True  # the logits


@dataclass
class _Node:
    segment: Segment
    call: Call
    step: Step
    input_count: int
    own_outputs: int  # the rest are side outputs


def _with_tensors(record: Record, tensors: tuple[Tensor, ...]) -> Record:
    record = copy.copy(record)
    record.tensors = tensors
    return record


class _Filtered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, node: _Node, records: dict[Hashable, Record], outputs: list[Tensor], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*sources[: node.input_count], *(x for r in records.values() for x in r.tensors))
        ctx.layout = {key: (_with_tensors(r, ()), len(r.tensors)) for key, r in records.items()}
        ctx.node, ctx.centrifuge_step = node, node.step
        ctx.set_materialize_grads(False)
        fresh = tuple(y.detach() for y in outputs)
        ctx.mark_non_differentiable(*(new for new, y in zip(fresh, outputs, strict=True) if not y.requires_grad))
        return fresh

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("The filtered backward has no second derivative: drop create_graph, or unpatch.")
        node: _Node = ctx.node
        saved, needed = iter(ctx.saved_tensors), ctx.needs_input_grad[3:]
        inputs = [next(saved).detach().requires_grad_(need) for need in needed[: node.input_count]]
        records = {key: _with_tensors(r, tuple(next(saved) for _ in range(n))) for key, (r, n) in ctx.layout.items()}
        with refusals(node.segment.name):
            arrived = {i: node.call.output_rows(g) for i, g in enumerate(gradients) if g is not None}
            found = _backward(node, inputs, records, arrived) if arrived else [None] * len(needed)
        return None, None, None, *found


def _backward(
    node: _Node, inputs: list[Tensor], records: dict[Hashable, Record], arrived: dict[int, Tensor]
) -> list[Tensor | None]:
    call, step, segment = node.call, node.step, node.segment
    settle = step.active_rows if segment.is_head else step.kept_rows
    for i, gradient in arrived.items():
        if i < node.own_outputs or i == min(arrived):
            rows = settle(gradient, segment.name)
    if not rows.count:
        return [torch.zeros_like(x) if x.requires_grad else None for x in (*inputs, *call.trained)]

    outputs, sources, aliases = call.replay(inputs, records, rows)
    seeds = []
    for i, gradient in arrived.items():
        seed = rows.gather(gradient)
        if i >= node.own_outputs and step.probability is not None:
            # A loss on a side output covers all rows, so the kept ones stand in for the dropped.
            seed = (seed.flatten(1) / rows.gather(step.probability.to(seed.device))[:, None]).to(seed.dtype)
        seeds.append(seed.view_as(outputs[i]))
    wanted = [x for x in (*sources, *aliases) if x.requires_grad]
    found = iter(torch.autograd.grad([outputs[i] for i in arrived], wanted, seeds, materialize_grads=True))

    results: list[Tensor | None] = []
    for x in inputs:
        dx = next(found) if x.requires_grad else None
        if dx is not None and call.by_token(x) is not None:
            dx = rows.scatter(dx).sum_to_size(x.shape)
            if x is inputs[0] and not segment.is_head:
                step.vouch(dx, rows)
        results.append(dx)
    return [*results, *found]
