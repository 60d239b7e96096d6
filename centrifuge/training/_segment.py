"""Makes a layer one autograd node, whose backward replays the layer on the kept rows."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from centrifuge.ops import _backends
from centrifuge.ops._sharded import is_sharded, splits_rows
from centrifuge.training import _guard
from centrifuge.training._graph import walk
from centrifuge.training._loss import refuse_second_derivative
from centrifuge.training._recorder import Recorder
from centrifuge.training._replay import Call, Forward, tensors_in
from centrifuge.training._step import Step
from centrifuge.training._tape import Record, ReplayError, refusals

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
    _checked: set[Hashable] = field(default_factory=set)

    def _refuse_inner_gradient(self, _: object) -> NoReturn:
        raise NotImplementedError(
            f"Gradient reached a tensor from inside {self.name}, whose activations Centrifuge does not keep. "
            "Take the loss from the layer's output, or call centrifuge.unpatch(model)."
        )

    def _traits(self, call: Call, inputs: list[Tensor]) -> Hashable:
        return sum(p.requires_grad for p in call.parameters), *map(call.token_axis, inputs)

    def _is_due(self, call: Call, inputs: list[Tensor]) -> bool:
        """On calls 1, 8, 64..., as a branch may start at zero; on new lengths, adapters and arguments."""
        self._calls += 1
        unseen = call.shape[1] > self._longest or self._traits(call, inputs) not in self._checked
        return unseen or self._calls >= self._next_check

    def _guard(self, call: Call, inputs: list[Tensor], outputs: list[Tensor], tape: Recorder, step: Step) -> None:
        backend = _backends.choose(step.settings.backend, outputs[0].device, torch.float32)
        _guard.check(call, inputs, outputs, tape.records, backend)
        self._longest = max(self._longest, call.shape[1])
        self._checked.add(self._traits(call, inputs))
        while self._next_check <= self._calls:
            self._next_check *= _RECHECK_FACTOR

    def run(
        self, module: nn.Module, forward: Forward, args: Any, kwargs: Any, step: Step, recompute: bool = False
    ) -> tuple[Any, Any]:
        """The dense forward pass. With `recompute`, the backward gets only the input, keys and values."""
        inputs = tensors_in((args, kwargs))
        hidden, versions = inputs[0], [x._version for x in inputs]
        call = Call(module, forward, (args, kwargs), hidden)
        if not hidden.numel() or not any(x.requires_grad for x in (*inputs, *call.parameters)):
            return forward(*args, **kwargs)
        with refusals(self.name):
            if splits_rows(hidden):
                raise ReplayError("its tokens are split across ranks, as in sequence parallelism; turn that off")
            _guard.refuse_backward_hooks(module)
            for p in filter(is_sharded, call.parameters):
                step.share_rows_across(cast(Any, p).device_mesh)
            due = self._is_due(call, inputs)
            tape = Recorder(call.shape, call.numbering, self._overwritten, watch=due and not self.is_head)
            # Gradients stay enabled, as layers take other paths without them, but nothing is saved.
            with torch.autograd.graph.saved_tensors_hooks(tape.count_save, self._refuse_inner_gradient), tape:
                result = forward(*args, **kwargs)
            if versions != [x._version for x in inputs]:
                raise ReplayError("it changes its input in place")
            outputs = tensors_in(result)
            nodes, call.trained = _graph_of(outputs, inputs, call.parameters)
            call.constants = tape.constants
            tape.settle_overwrites()
            if due:
                self._guard(call, inputs, outputs, tape, step)
        ahead = None if self.is_head else step.rows_ahead(hidden.device)
        records = tape.trimmed(nodes, recompute, ahead)
        tape.records.clear()  # the inner graph holds the tape, through its hook
        node = _Node(self, call, step, len(inputs), len(tensors_in(result[0])))
        fresh = iter(_Filtered.apply(node, records, outputs, *inputs, *call.trained))
        return pytree.tree_map_only(Tensor, lambda _: next(fresh), result)


def _graph_of(outputs: list[Tensor], inputs: list[Tensor], parameters: list[Any]) -> tuple[set[Any], list[Tensor]]:
    """The inner nodes, and the parameters that they reach: the others keep `grad=None`."""
    edges = {id(x): torch.autograd.graph.get_gradient_edge(x).node for x in (*inputs, *parameters) if x.requires_grad}
    known = set(edges.values())
    nodes = set(walk([y.grad_fn for y in outputs], known.__contains__))
    if any(hasattr(node, "variable") for node in nodes - known):
        raise ReplayError("it uses a trainable tensor that is neither its argument nor its own parameter")
    return nodes - known, [p for p in parameters if edges.get(id(p)) in nodes]


@dataclass
class _Node:
    segment: Segment
    call: Call
    step: Step
    input_count: int
    own_outputs: int  # the rest are side outputs


class _Filtered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, node: _Node, records: dict[Hashable, Record], outputs: list[Tensor], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(
            *sources[: node.input_count], *(x for r in records.values() for x in (*r.tensors, *r.kept))
        )
        ctx.layout = [(key, replace(r, tensors=(), kept=()), len(r.tensors), len(r.kept)) for key, r in records.items()]
        ctx.node, ctx.centrifuge_step = node, node.step
        ctx.set_materialize_grads(False)
        fresh = tuple(y.detach() for y in outputs)
        ctx.mark_non_differentiable(*(new for new, y in zip(fresh, outputs, strict=True) if not y.requires_grad))
        return fresh

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        node: _Node = ctx.node
        saved, needed = iter(ctx.saved_tensors), ctx.needs_input_grad[3:]
        inputs = [next(saved).detach().requires_grad_(need) for need in needed[: node.input_count]]
        records = {
            key: replace(r, tensors=tuple(islice(saved, m)), kept=tuple(islice(saved, n)))
            for key, r, m, n in ctx.layout
        }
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

    if any(record.kept for record in records.values()) and not step.saved_for(rows):
        records = {key: replace(record, kept=()) for key, record in records.items()}
    outputs, sources = call.replay(inputs, records, rows)
    seeds = []
    for i, gradient in arrived.items():
        seed = rows.gather(gradient)
        if i >= node.own_outputs and step.probability is not None:
            # A loss on a side output covers all rows, so the kept ones stand in for the dropped.
            seed = (seed.flatten(1) / rows.gather(step.probability.to(seed.device))[:, None]).to(seed.dtype)
        seeds.append(seed.view_as(outputs[i]))
    found = iter(call.gradients([outputs[i] for i in arrived], seeds, [x for x in sources if x.requires_grad]))

    results: list[Tensor | None] = []
    for x in inputs:
        dx = next(found) if x.requires_grad else None
        if dx is not None and call.token_axis(x) is not None:
            dx = rows.scatter(dx)
            dx = dx if dx.shape == x.shape else dx.sum_to_size(x.shape)
            if x is inputs[0] and not segment.is_head:
                step.vouch(dx, rows)
        results.append(dx)
    return [*results, *found]
