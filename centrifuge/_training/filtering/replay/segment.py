"""A layer's dense pass, which makes it one autograd node, and what is learnt about the layer from call to call."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import have_hooks, version_of
from centrifuge._runtime.sharding import is_sharded, splits_rows
from centrifuge._training.filtering.replay import guard
from centrifuge._training.filtering.replay.call import Arguments, Call, Forward
from centrifuge._training.filtering.replay.node import Filtered, Node
from centrifuge._training.filtering.replay.plan import cache as plan_cache
from centrifuge._training.filtering.replay.plan.cache import CacheEntry, CheckedPlan, Run
from centrifuge._training.filtering.replay.recorded import RecordedAttention
from centrifuge._training.filtering.replay.recorder import Recorder
from centrifuge._training.filtering.replay.tape import BOF4, Records, ReplayError
from centrifuge._training.filtering.step import Step
from centrifuge._training.packing.arguments import flatten, tensors_in, walk
from centrifuge._training.packing.probe import Schedule
from centrifuge._training.packing.rows import Packing

_MOST_PLANS = 32  # that one layer may start, as a number in it may change with every step
_PLAIN = {Tensor, nn.Parameter, *BOF4.parameters}


@dataclass(eq=False)
class Segment:
    """A decoder layer, a part of one, or the head, and what has been learnt about it."""

    name: str
    is_head: bool = False
    is_part: bool = False  # of a layer that is not replayed whole
    _overwritten: set[Hashable] = field(default_factory=set)
    schedule: Schedule = field(default_factory=Schedule)  # of the guard
    _plans: int = 0

    def _refuse_inner_gradient(self, _: object) -> NoReturn:
        raise NotImplementedError(
            f"Gradient reached a tensor from inside {self.name}, whose activations Centrifuge does not keep. "
            "Take the loss from the layer's output, or patch with drop=0."
        )

    def _traits(self, call: Call) -> Hashable:
        return sum([p.requires_grad for p in call.parameters]), *call.axes

    def _guard(self, run: Run) -> None:
        if not run.is_guarded:
            guard.check(run.call, run.inputs, run.outputs, run.tape.records, run.backend)
            run.is_guarded = True
            self.schedule.passed(self._traits(run.call), 0)

    def _check_surroundings(self, call: Call, modules: list[nn.Module], inputs: list[Tensor], step: Step) -> str | None:
        """Refuses what cannot be replayed. Returns why no plan can stand for the replay, if that shows already."""
        obstacle = None
        if self.is_head or call.shape[0] * call.shape[1] < plan_cache.LEAST_TOKENS:
            obstacle = "it has too few tokens to learn its backward from"
        if not _PLAIN.issuperset(map(type, (*inputs, *call.parameters, *call.buffers))):
            obstacle = "it has tensors of another class, such as DTensor"
            if splits_rows(inputs[0]):
                raise ReplayError("its tokens are split across ranks, as in sequence parallelism; turn that off")
            for p in filter(is_sharded, call.parameters):
                step.choice.share_rows_across(cast(Any, p).device_mesh)
        if have_hooks(modules[1:]):
            guard.refuse_backward_hooks(modules)
            obstacle = "a module in it has a forward hook"
        return obstacle

    def _plan(self, run: Run, entry: CacheEntry, records: Records, step: Step) -> CheckedPlan | str:
        """The plan for this call, or why there is none. It learns only from a pass that the guard has checked."""
        saving = run.backend, *[(len(r.tensors), len(r.kept), r.unread) for r in records.values()]
        if saving not in entry.plans and self._plans < _MOST_PLANS:
            self._plans += 1
            self._guard(run)
            try:
                entry.plans[saving] = plan_cache.build(run)
            except FloatingPointError:
                return "its values are not finite"
            except plan_cache.WrongPlan as fault:
                entry.plans[saving] = str(fault)
                step.history.warn_once(
                    f"Centrifuge made a plan for the backward of {self.name}, and threw it away, as {fault}. "
                    "Training is right without it, but costs the host more. Please report this."
                )
        return entry.plans.get(saving, "its operations keep changing")

    def run(
        self,
        modules: list[nn.Module],
        forward: Forward,
        arguments: Arguments,
        step: Step,
        packing: Packing | None = None,
        recompute: bool = False,
    ) -> tuple[Any, Any]:
        """The forward pass. With `recompute`, the backward gets only the input, keys and values."""
        inputs, call, (args, kwargs) = arguments.tensors, Call(modules, forward, arguments), arguments.given
        if not (
            torch.is_grad_enabled()
            and any([x.requires_grad for x in (*inputs, *call.parameters)])
            and inputs[0].numel()
        ):
            return forward(*args, **kwargs)
        device, versions = inputs[0].device, [*map(version_of, inputs)]
        obstacle, due = (
            self._check_surroundings(call, modules, inputs, step),
            self.schedule.is_due(self._traits(call), 0),
        )
        watch, first_node = due and not self.is_head, private.next_node_number()
        tape = Recorder(call.shape, call.numbering, call.script(inputs), self._overwritten, watch)
        # Gradients stay enabled, as layers take other paths without them, but nothing is saved.
        with torch.autograd.graph.saved_tensors_hooks(tape.count_save, self._refuse_inner_gradient), tape:
            result = forward(*args, **kwargs)
        call.note_rewrites()
        nodes = private.next_node_number() - first_node  # shows even a Function that calls nothing
        if versions != [*map(version_of, inputs)]:
            raise ReplayError("it changes its input in place")
        leaves = list[Any]()
        build = flatten(result, leaves)
        outputs = [x for x in leaves if isinstance(x, Tensor)]
        if not any([y.requires_grad for y in outputs]):  # as with a merged adapter
            return result
        script = tape.script.closed([*[x for x in inputs if x.requires_grad], *outputs], nodes, call.autocast, device)
        obstacle, last_foreign = obstacle or tape.script.obstacle, -1
        if obstacle or (entry := plan_cache.lookup(self, script, call.shape)) is None:
            graph, trained = _graph_of(outputs, inputs, call.parameters)
            last_foreign = max((private.node_number(node) for node in graph if _is_foreign(node)), default=-1)
            obstacle = "it has an autograd Function of its own" if any(map(_is_custom, graph)) else obstacle
            entry = CacheEntry(trained) if obstacle else plan_cache.store(self, script, call.shape, CacheEntry(trained))
        call.trained, call.constants = [call.parameters[i] for i in entry.trained], tape.script.floats
        tape.settle_overwrites()
        ahead = None
        if packing:
            step.choice.listen(tape.records.values(), packing)
            ahead = known.rows(device, packing) if (known := step.choice.rows_ahead()) else None
        run = Run(call, inputs, outputs, tape, step.layout.backend(device), recompute, ahead is not None)
        if due:
            self._guard(run)
        records = tape.trimmed(last_foreign, recompute, ahead)
        plan = obstacle or self._plan(run, entry, records, step)
        tape.records.clear()  # the inner graph holds the tape, through its hook
        if not self.is_head:
            step.audit.layers.append((tape.weights, plan if isinstance(plan, str) else None))
        own = 1 if isinstance(result[0], Tensor) else len(tensors_in(result[0]))
        node = Node(self.name, self.is_part, call, step, own, None if isinstance(plan, str) else plan, packing)
        fresh = iter(Filtered.apply(node, records, outputs, *inputs, *call.trained))
        return build(next(fresh) if isinstance(x, Tensor) else x for x in leaves)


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
