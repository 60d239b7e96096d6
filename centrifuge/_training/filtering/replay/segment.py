"""The forward of a filtered call, which records a tape and makes the call one autograd node."""

from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import version_of
from centrifuge._runtime.sharding import is_sharded, splits_rows
from centrifuge._training.filtering.replay.node import FilteredBackward, Finished, Role
from centrifuge._training.filtering.replay.precedent import Graph, Precedent, read_graph
from centrifuge._training.filtering.replay.recorder import Recorder
from centrifuge._training.filtering.replay.replay import Forward, Replay, take_tensors
from centrifuge._training.filtering.replay.tape import Records, ReplayError, Watched
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.layers.unit import Unit, has_matrix, unit_of
from centrifuge._training.packing.arguments import Arguments, flatten, tensors_in
from centrifuge._training.packing.rows import Packing
from centrifuge._training.probe.facts import Behaviour
from centrifuge._training.provenance import first_unknown

SPLIT_ACROSS_RANKS = "its tokens are split across ranks, as in sequence parallelism; turn that off"


class ToRecord(NamedTuple):
    modules: list[nn.Module]  # the module, and then all that is in it
    forward: Forward
    arguments: Arguments
    packing: Packing | None = None  # of its rows. The head may have any
    behaviour: Behaviour | None = None  # as the probe has found it. Each probe makes a new one
    recomputes: bool = False  # the backward gets only its input, keys and values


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


@contextmanager
def _without_graph() -> Iterator[None]:
    """Autocast would keep a weight that it casts here for later calls, which may need its gradient."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _leave_to_replay(tape: Recorder, behaviour: Behaviour) -> None:
    """For a module that moves its rows, so that a recorded row is not the token's in that place."""
    if not behaviour.is_repeatable:
        raise ReplayError(
            "it puts its tokens in another order, so its dropout, its router's choices or what it gets from other "
            "ranks cannot be matched with them"
        )
    tape.forget_results()


class Segment:
    """A decoder layer, a part of one, or the head; and what is learnt about it from call to call."""

    def __init__(self, name: str, role: Role) -> None:
        self.name = name
        self.role = role
        self._overwritten: set[Hashable] = set()  # the results that it changes later, of which copies are recorded
        # A `Function` may write to a result unseen, as Triton kernels do. So after a new one, values are compared.
        self._functions: frozenset[type] | None = None if role is not Role.HEAD else frozenset()
        self._behaviour: Behaviour | None = None  # for which the next two hold
        self._watched: Watched | None = None
        self._precedent: Precedent | None = None

    def _refuse_inner_gradient(self, _: object) -> NoReturn:
        raise NotImplementedError(
            f"Gradient reached a tensor from inside {self.name}, whose activations Centrifuge does not keep. "
            "Take the loss from the layer's output, or patch with drop=0."
        )

    def _units_to_watch(self, call: ToRecord) -> Watched | None:
        """None: a tape must see all ops."""
        behaviour = call.behaviour
        if behaviour is not self._behaviour:
            self._behaviour = behaviour
            self._precedent = None
            self._watched = None
            if behaviour is not None and behaviour.is_repeatable and not has_matrix(call.modules[0]):
                with_matrix = [x for x in call.modules[1:] if isinstance(x, nn.Linear) or has_matrix(x)]
                units = frozenset(unit_of(module, f"a module in {self.name}") for module in with_matrix)
                self._watched = Watched(units, frozenset(unit for unit in units if unit.is_plain_linear()))
        if self._watched is not None and private.have_hooks(call.modules[1:]):  # a library's, which must run
            self._precedent = None
            return self._watched._replace(linears=frozenset())
        return self._watched

    def run(self, call: ToRecord, step: FilteredStep) -> tuple[Any, Any]:
        inputs, blank = take_tensors(call.arguments)
        replay = Replay(call.modules, call.forward, inputs, blank, self._units_to_watch(call))
        learns = torch.is_grad_enabled() and any([x.requires_grad for x in (*inputs, *replay.parameters)])
        if not (learns and inputs[0].numel()):
            return call.forward(*call.arguments[0], **call.arguments[1])
        if self._precedent is not None and not self._precedent.holds_for(replay, inputs):
            self._precedent = None
        precedent = self._precedent
        self._check_surroundings(replay, inputs[0], step)

        tape = Recorder(replay.shape, replay.scope, self._overwritten, compares=self._functions is None)
        result = self._record(call, tape, inputs, with_graph=precedent is None)
        leaves: list[Any] = []
        build = flatten(result, leaves)
        outputs = [x for x in leaves if isinstance(x, Tensor)]
        if precedent is not None:
            differentiable = [True] * len(outputs)
            replay.end_forward(precedent.trained, precedent.snapshot)
            tape.settle_overwrites()
            unread = precedent.unread
        else:
            differentiable = [y.requires_grad for y in outputs]
            if not any(differentiable):  # as with a merged adapter
                return result
            unread = self._learn(replay, tape, inputs, outputs)

        if call.behaviour is not None and call.behaviour.moves_rows:
            _leave_to_replay(tape, call.behaviour)
        records = self._records_to_save(tape, unread, call, step)
        own_outputs = 1 if isinstance(result[0], Tensor) else len(tensors_in(result[0]))
        finished = Finished(self.name, self.role, replay, step, call.packing, own_outputs, differentiable)
        fresh = iter(FilteredBackward.apply(finished, records, outputs, *inputs, *replay.trained))
        return build(next(fresh) if isinstance(x, Tensor) else x for x in leaves)

    def _record(self, call: ToRecord, tape: Recorder, inputs: list[Tensor], with_graph: bool) -> Any:
        """Runs the module's code. A graph that it builds is only read, so nothing is saved for it."""
        versions = [*map(version_of, inputs)]
        saving_nothing = torch.autograd.graph.saved_tensors_hooks(tape.count_save, self._refuse_inner_gradient)
        with saving_nothing if with_graph else _without_graph():
            result = tape.run(call.forward, *call.arguments)
        if versions != [*map(version_of, inputs)]:
            raise ReplayError("it changes its input in place")
        return result

    def _learn(self, replay: Replay, tape: Recorder, inputs: list[Tensor], outputs: list[Tensor]) -> Set[Hashable]:
        """Reads a call's graph. Returns the results on which the backward does not depend."""
        graph = read_graph(outputs, inputs, replay)
        snapshot = replay.end_forward(graph.trained)
        tape.settle_overwrites()
        if self._functions is None:
            self._functions = graph.functions
        elif not graph.functions <= self._functions:
            tape.forget_results()
            self._functions = None
        unread = tape.unread(graph.last_foreign)
        if len(outputs) == 1 and self._is_predictable(replay, graph):
            inputs_learn = [x.requires_grad for x in inputs]
            self._precedent = Precedent([*map(id, replay.parameters)], snapshot, inputs_learn, graph.trained, unread)
        return unread

    def _is_predictable(self, replay: Replay, graph: Graph) -> bool:
        """Whether the module's settings alone decide its graph, and only its output leads into that."""
        watched = replay.scope.watched
        if watched is None or watched.linears != watched.units or self.role is not Role.LAYER:
            return False
        assert self._behaviour is not None
        reaches_all = len(graph.trained) == sum(p.requires_grad for p in replay.parameters)
        has_own_ways = graph.functions or self._behaviour.writes_attributes or first_unknown(replay.modules) is not None
        return reaches_all and not has_own_ways and all(type(p) is nn.Parameter for p in replay.parameters)

    def _check_surroundings(self, replay: Replay, hidden: Tensor, step: FilteredStep) -> None:
        if splits_rows(hidden):
            raise ReplayError(SPLIT_ACROSS_RANKS)
        for p in replay.parameters:
            if type(p) is not nn.Parameter and is_sharded(p):
                step.choice.share_rows_across(p.device_mesh)
        refuse_backward_hooks(replay.modules)

    def _records_to_save(self, tape: Recorder, unread: Set[Hashable], call: ToRecord, step: FilteredStep) -> Records:
        ahead = None
        if call.packing is not None:
            step.choice.listen(tape.records.values(), call.packing)
            if (kept := step.choice.rows_ahead()) is not None:
                ahead = kept.rows(tensors_in(call.arguments)[0].device, call.packing)
            step.audit.weights.append(tape.weights)
        records = tape.trimmed(unread, call.recomputes, ahead)
        tape.records.clear()  # the inner graph holds the tape, through its hook
        return records


def segment_of(unit: Unit, name: str, role: Role) -> Segment:
    """It lives as long as the unit."""
    if role not in unit.memo:
        unit.memo[role] = Segment(name, role)
    return unit.memo[role]
