"""A layer's dense pass, which makes it one autograd node, and what is learnt about the layer from call to call."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import has_backward_hooks, have_hooks, pytree, version_of
from centrifuge._runtime.sharding import is_sharded, splits_rows
from centrifuge._training.ops.packing import Packing
from centrifuge._training.replay import guard
from centrifuge._training.replay.call import Arguments, Call, Forward, tensors_in
from centrifuge._training.replay.node import Filtered, Node, expanded
from centrifuge._training.replay.plan import lessons
from centrifuge._training.replay.plan.lessons import Learnt, Lesson, Run
from centrifuge._training.replay.recorded import RecordedAttention
from centrifuge._training.replay.recorder import Recorder
from centrifuge._training.replay.tape import BOF4, Records, ReplayError, refusals
from centrifuge._training.selection.graph import walk
from centrifuge._training.selection.step import Step

_RECHECK_FACTOR = 8
_MOST_PLANS = 32  # that one layer may start, as a number in it may change with every step
_PLAIN = {Tensor, nn.Parameter, *BOF4.parameters}


@dataclass(eq=False)
class Segment:
    """A decoder layer, a part of one, or the head, and what has been learnt about it."""

    name: str
    is_head: bool = False
    is_part: bool = False  # of a layer that is not replayed whole
    _overwritten: set[Hashable] = field(default_factory=set)
    _calls: int = 0
    _next_check: int = 1
    _longest: int = 0
    _checked: set[Hashable] = field(default_factory=set)
    _plans: int = 0
    mixes: bool = False  # the guard has refused it in a pass with no backward

    @property
    def is_checked(self) -> bool:
        return bool(self._checked)

    def _refuse_inner_gradient(self, _: object) -> NoReturn:
        raise NotImplementedError(
            f"Gradient reached a tensor from inside {self.name}, whose activations Centrifuge does not keep. "
            "Take the loss from the layer's output, or call centrifuge.unpatch(model)."
        )

    def _traits(self, call: Call) -> Hashable:
        return sum([p.requires_grad for p in call.parameters]), *call.axes

    def _is_due(self, call: Call) -> bool:
        """On calls 1, 8, 64..., as a branch may start at zero; on new lengths, adapters and arguments."""
        self._calls += 1
        unseen = call.shape[1] > self._longest or self._traits(call) not in self._checked
        return unseen or self._calls >= self._next_check

    def _guard(self, run: Run) -> None:
        if run.is_guarded:
            return
        call = run.call
        guard.check(call, run.inputs, run.outputs, run.tape.records, run.backend)
        run.is_guarded = True
        self._longest = max(self._longest, call.shape[1])
        self._checked.add(self._traits(call))
        while self._next_check <= self._calls:
            self._next_check *= _RECHECK_FACTOR

    def _check_surroundings(self, call: Call, modules: list[nn.Module], inputs: list[Tensor], step: Step) -> str | None:
        """Refuses what cannot be replayed. Returns why no plan can stand for the replay, if that shows already."""
        obstacle = None
        if self.is_head or call.shape[0] * call.shape[1] < lessons.LEAST_TOKENS:
            obstacle = "it has too few tokens to learn its backward from"
        if not _PLAIN.issuperset(map(type, (*inputs, *call.parameters, *call.buffers))):
            obstacle = "it has tensors of another class, such as DTensor"
            if splits_rows(inputs[0]):
                raise ReplayError("its tokens are split across ranks, as in sequence parallelism; turn that off")
            for p in filter(is_sharded, call.parameters):
                step.choice.share_rows_across(cast(Any, p).device_mesh)
        if have_hooks(modules[1:]):
            guard.refuse_backward_hooks(modules[0])
            obstacle = "a module in it has a forward hook"
        return obstacle

    def _plan(self, run: Run, lesson: Lesson, records: Records, step: Step) -> Learnt | str:
        """The plan for this call, or why there is none. It learns only from a pass that the guard has checked."""
        saving = run.backend, *[(len(r.tensors), len(r.kept), r.unread) for r in records.values()]
        if saving not in lesson.plans and self._plans < _MOST_PLANS:
            self._plans += 1
            self._guard(run)
            try:
                lesson.plans[saving] = lessons.learn(run)
            except FloatingPointError:
                return "its values are not finite"
            except lessons.WrongPlan as fault:
                lesson.plans[saving] = str(fault)
                step.history.warn_once(
                    f"Centrifuge made a plan for the backward of {self.name}, and threw it away, as {fault}. "
                    "Training is right without it, but costs the host more. Please report this."
                )
        return lesson.plans.get(saving, "its operations keep changing")

    def without_backward(
        self, modules: list[nn.Module], forward: Forward, arguments: Arguments, step: Step, packing: Packing | None
    ) -> tuple[Any, Any]:
        """Packed rows need the guard as the replay does, and the tape for their random numbers."""
        inputs, call = arguments.tensors, Call(modules, forward, arguments)
        with refusals(self.name), torch.no_grad():
            if have_hooks(modules[1:]) and any(map(has_backward_hooks, modules[1:])):
                raise ReplayError("a module in it has a backward hook")
            due, (args, kwargs) = self._is_due(call) and not self.is_head, arguments.given
            with Recorder(call.shape, call.numbering, call.script(inputs), self._overwritten, due, packing) as tape:
                leaves, structure = pytree.tree_flatten(forward(*args, **kwargs))
            outputs, call.constants = [x for x in leaves if isinstance(x, Tensor)], tape.script.floats
            if due:
                tape.settle_overwrites()
                self._guard(Run(call, inputs, outputs, tape, step.layout.backend(inputs[0].device), False, False))
            fresh = iter(expanded(outputs, packing))
        return structure.unflatten([next(fresh) if isinstance(x, Tensor) else x for x in leaves])

    def run(
        self,
        modules: list[nn.Module],
        forward: Forward,
        whole: Arguments,
        step: Step,
        recompute: bool = False,
        packed: tuple[Packing, Arguments] | None = None,
    ) -> tuple[Any, Any]:
        """The forward pass, on all rows or on the `packed` ones.

        With `recompute`, the backward gets only the input, keys and values.
        """
        packing, arguments = packed or (None, whole)
        inputs, call = arguments.tensors, Call(modules, forward, arguments)
        args, kwargs = arguments.given
        if not torch.is_grad_enabled() or not any([x.requires_grad for x in (*inputs, *call.parameters)]):
            return (
                self.without_backward(modules, forward, arguments, step, packing)
                if packed
                else forward(*args, **kwargs)
            )
        if not inputs[0].numel():
            return forward(*args, **kwargs)

        device, versions = inputs[0].device, [*map(version_of, inputs)]
        with refusals(self.name):
            obstacle, due = self._check_surroundings(call, modules, inputs, step), self._is_due(call)
            watch, first_node = due and not self.is_head, private.next_node_number()
            tape = Recorder(call.shape, call.numbering, call.script(inputs), self._overwritten, watch, packing)
            # Gradients stay enabled, as layers take other paths without them, but nothing is saved.
            with torch.autograd.graph.saved_tensors_hooks(tape.count_save, self._refuse_inner_gradient), tape:
                result = forward(*args, **kwargs)
            call.note_rewrites()
            nodes = private.next_node_number() - first_node  # shows even a Function that calls nothing
            if versions != [*map(version_of, inputs)]:
                raise ReplayError("it changes its input in place")
            leaves, structure = pytree.tree_flatten(result)
            outputs = [x for x in leaves if isinstance(x, Tensor)]
            script = tape.script.closed(
                [*[x for x in inputs if x.requires_grad], *outputs], nodes, call.autocast, device
            )
            obstacle, last_foreign = obstacle or tape.script.obstacle, -1
            if obstacle or (lesson := lessons.recall(self, script, call.shape)) is None:
                graph, trained = _graph_of(outputs, inputs, call.parameters)
                last_foreign = max((private.node_number(node) for node in graph if _is_foreign(node)), default=-1)
                obstacle = "it has an autograd Function of its own" if any(map(_is_custom, graph)) else obstacle
                lesson = Lesson(trained) if obstacle else lessons.remember(self, script, call.shape, Lesson(trained))
            call.trained, call.constants = [call.parameters[i] for i in lesson.trained], tape.script.floats
            tape.settle_overwrites()
            step.choice.listen(tape.records.values(), packing)
            known = None if self.is_head else step.choice.rows_ahead()
            ahead = known.rows(device, packing is not None) if known else None
            ahead = packing.replayed(ahead) if packing and ahead else ahead
            run = Run(call, inputs, outputs, tape, step.layout.backend(device), recompute, ahead is not None)
            if due:
                self._guard(run)
            records = tape.trimmed(last_foreign, recompute, ahead)
            plan = obstacle or self._plan(run, lesson, records, step)
        tape.records.clear()  # the inner graph holds the tape, through its hook
        if not self.is_head:
            step.audit.layers.append((tape.weights, plan if isinstance(plan, str) else None))
        own = 1 if isinstance(result[0], Tensor) else len(tensors_in(result[0]))
        learnt = None if isinstance(plan, str) else plan
        node = Node(self.name, self.is_head, self.is_part, call, step, own, learnt, packing)
        fresh = iter(Filtered.apply(node, records, inputs, outputs, *whole.tensors, *call.trained))
        return structure.unflatten([next(fresh) if isinstance(x, Tensor) else x for x in leaves])


def _graph_of(outputs: list[Tensor], inputs: list[Tensor], parameters: list[Any]) -> tuple[set[Any], list[int]]:
    """The inner nodes, and the numbers of the parameters that they reach: the others keep `grad=None`."""
    edges = {id(x): torch.autograd.graph.get_gradient_edge(x).node for x in (*inputs, *parameters) if x.requires_grad}
    known = set(edges.values())
    nodes = set(walk([y.grad_fn for y in outputs], known.__contains__))
    if any(hasattr(node, "variable") for node in nodes - known):
        raise ReplayError("it uses a trainable tensor that is neither its argument nor its own parameter")
    return nodes - known, [i for i, p in enumerate(parameters) if edges.get(id(p)) in nodes]


def _is_custom(node: Any) -> bool:
    return private.function_of(node) not in (None, RecordedAttention, *BOF4.nodes)


def _is_foreign(node: Any) -> bool:
    return _is_custom(node) and not private.function_of(node).__module__.startswith(("torch.", "centrifuge."))
