"""The forward of a filtered call, which records a tape and makes the call one autograd node."""

from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import version_of
from centrifuge._runtime.sharding import is_sharded, splits_rows
from centrifuge._training.filtering.replay.node import FilteredBackward, Finished, Role
from centrifuge._training.filtering.replay.recorded import RecordedAttention
from centrifuge._training.filtering.replay.recorder import Recorder
from centrifuge._training.filtering.replay.replay import Forward, Replay, take_tensors
from centrifuge._training.filtering.replay.tape import BOF4, Records, ReplayError
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.layers.unit import Unit, has_matrix, unit_of
from centrifuge._training.packing.arguments import Arguments, flatten, tensors_in
from centrifuge._training.packing.rows import Packing

_OUR_FUNCTIONS = {RecordedAttention, *BOF4.nodes}
SPLIT_ACROSS_RANKS = "its tokens are split across ranks, as in sequence parallelism; turn that off"


class ToRecord(NamedTuple):
    modules: list[nn.Module]  # the module, and then all that is in it
    forward: Forward
    arguments: Arguments
    packing: Packing | None = None  # of its rows. The head may have any
    is_plain: bool = False  # it draws no noise, routes no tokens and talks to no other rank
    recomputes: bool = False  # the backward gets only its input, keys and values


class _Graph(NamedTuple):
    """What a call's own autograd nodes show."""

    trained: list[Tensor]  # the parameters that they reach. The others keep `grad=None`
    functions: frozenset[type]  # each `autograd.Function` that is not ours
    last_foreign: int  # the number of the last node that is not PyTorch's or ours, and may hold values without saving


def _read_graph(outputs: list[Tensor], inputs: list[Tensor], replay: Replay) -> _Graph:
    seen: set[Any] = {None, *[x.grad_fn for x in inputs]}
    pending: list[Any] = [y.grad_fn for y in outputs]
    leaves = set()
    functions = set()
    last_foreign = -1
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if parents := node.next_functions:
            pending += [parent for parent, _ in parents]
            function = private.function_of(node)
            if function is not None and function not in _OUR_FUNCTIONS:
                functions.add(function)
                if not function.__module__.startswith(("torch.", "centrifuge.")):
                    last_foreign = max(last_foreign, private.node_number(node))
        elif hasattr(node, "variable"):
            leaves.add(id(node.variable))
    if leaves.difference(replay.scope.parameters, map(id, inputs)):
        raise ReplayError("it uses a trainable tensor that is neither its argument nor its own parameter")
    return _Graph([p for p in replay.parameters if id(p) in leaves], frozenset(functions), last_foreign)


def refuse_backward_hooks(modules: list[nn.Module]) -> None:
    """Those inside a layer would fire in the replay. Those on the layer itself fire outside it."""
    if not private.have_hooks(modules[1:]):
        return
    for name, module in modules[0].named_modules():
        if name and private.has_backward_hooks(module):
            raise ReplayError(
                f"its {name} has a module backward hook, its own or a global one, which would see the kept rows alone, "
                "and no weight gradient yet. Hook the layer or a parameter instead. If transformers' tensor "
                "parallelism set the hook, upgrade transformers"
            )


class Segment:
    """A decoder layer, a part of one, or the head; and what is learnt about it from call to call."""

    def __init__(self, name: str, role: Role) -> None:
        self.name = name
        self.role = role
        self._overwritten: set[Hashable] = set()  # the results that it changes later, of which copies are recorded
        # A `Function` may write to a result unseen, as Triton kernels do. So after a new one, values are compared.
        self._functions: frozenset[type] | None = None if role is not Role.HEAD else frozenset()
        self._with_matrix: set[Unit] = set()
        self._modules: list[int] = []  # the ids of those among which they were found

    def _refuse_inner_gradient(self, _: object) -> NoReturn:
        raise NotImplementedError(
            f"Gradient reached a tensor from inside {self.name}, whose activations Centrifuge does not keep. "
            "Take the loss from the layer's output, or patch with drop=0."
        )

    def _units_to_watch(self, call: ToRecord) -> set[Unit] | None:
        """None: a tape must see all ops."""
        if not call.is_plain or has_matrix(call.modules[0]):
            return None
        ids = [*map(id, call.modules[1:])]
        if ids != self._modules:
            self._modules = ids
            with_matrix = (module for module in call.modules[1:] if isinstance(module, nn.Linear) or has_matrix(module))
            self._with_matrix = {unit_of(module, f"a module in {self.name}") for module in with_matrix}
        return self._with_matrix

    def run(self, call: ToRecord, step: FilteredStep) -> tuple[Any, Any]:
        inputs, blank = take_tensors(call.arguments)
        replay = Replay(call.modules, call.forward, inputs, blank, self._units_to_watch(call))
        learns = torch.is_grad_enabled() and any([x.requires_grad for x in (*inputs, *replay.parameters)])
        if not (learns and inputs[0].numel()):
            return call.forward(*call.arguments[0], **call.arguments[1])
        self._check_surroundings(replay, inputs[0], step)

        versions = [*map(version_of, inputs)]
        tape = Recorder(replay.shape, replay.scope, self._overwritten, compares=self._functions is None)
        # Gradients stay enabled, as layers take other paths without them, but nothing is saved.
        with torch.autograd.graph.saved_tensors_hooks(tape.count_save, self._refuse_inner_gradient):
            result = tape.run(call.forward, *call.arguments)
        if versions != [*map(version_of, inputs)]:
            raise ReplayError("it changes its input in place")

        leaves: list[Any] = []
        build = flatten(result, leaves)
        outputs = [x for x in leaves if isinstance(x, Tensor)]
        if not any([y.requires_grad for y in outputs]):  # as with a merged adapter
            return result
        graph = _read_graph(outputs, inputs, replay)
        replay.end_forward(graph.trained)
        records = self._records_to_save(tape, graph, call, step)
        own_outputs = 1 if isinstance(result[0], Tensor) else len(tensors_in(result[0]))
        finished = Finished(self.name, self.role, replay, step, call.packing, own_outputs)
        fresh = iter(FilteredBackward.apply(finished, records, outputs, *inputs, *replay.trained))
        return build(next(fresh) if isinstance(x, Tensor) else x for x in leaves)

    def _check_surroundings(self, replay: Replay, hidden: Tensor, step: FilteredStep) -> None:
        if splits_rows(hidden):
            raise ReplayError(SPLIT_ACROSS_RANKS)
        for p in replay.parameters:
            if type(p) is not nn.Parameter and is_sharded(p):
                step.choice.share_rows_across(p.device_mesh)
        refuse_backward_hooks(replay.modules)

    def _records_to_save(self, tape: Recorder, graph: _Graph, call: ToRecord, step: FilteredStep) -> Records:
        tape.settle_overwrites()
        if self._functions is None:
            self._functions = graph.functions
        elif not graph.functions <= self._functions:
            tape.forget_results()
            self._functions = None
        ahead = None
        if call.packing is not None:
            step.choice.listen(tape.records.values(), call.packing)
            if (kept := step.choice.rows_ahead()) is not None:
                ahead = kept.rows(tensors_in(call.arguments)[0].device, call.packing)
            step.audit.weights.append(tape.weights)
        records = tape.trimmed(graph.last_foreign, call.recomputes, ahead)
        tape.records.clear()  # the inner graph holds the tape, through its hook
        return records


_segments: WeakKeyDictionary[object, dict[Role, Segment]] = WeakKeyDictionary()


def segment_of(owner: object, name: str, role: Role) -> Segment:
    """It lives as long as its `owner`."""
    by_role = _segments.setdefault(owner, {})
    if role not in by_role:
        by_role[role] = Segment(name, role)
    return by_role[role]
