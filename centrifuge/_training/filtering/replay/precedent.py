"""What a call's autograd graph shows about a module, and when a later call can do without that graph."""

from collections.abc import Hashable, Set
from typing import Any, NamedTuple

from torch import Tensor

from centrifuge._runtime import private
from centrifuge._training.filtering.replay.recorded import RecordedAttention
from centrifuge._training.filtering.replay.replay import Replay
from centrifuge._training.filtering.replay.tape import BOF4, ReplayError
from centrifuge._training.layers.snapshot import ModelSnapshot

_OUR_FUNCTIONS = {RecordedAttention, *BOF4.nodes}


class Graph(NamedTuple):
    """What a call's own autograd nodes show."""

    trained: list[Tensor]  # the parameters that they reach. The others keep `grad=None`
    functions: frozenset[type]  # each `autograd.Function` that is not ours
    last_foreign: int  # the number of the last node that is not PyTorch's or ours, and may hold values without saving


def read_graph(outputs: list[Tensor], inputs: list[Tensor], replay: Replay) -> Graph:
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
    return Graph([p for p in replay.parameters if id(p) in leaves], frozenset(functions), last_foreign)


class Precedent(NamedTuple):
    """An earlier call, whose graph a later one would have too. That one can run under `no_grad`, in half the time.

    Only a layer of known code has one, whose matrices are all in plain `nn.Linear` modules.
    """

    parameters: list[int]  # their ids
    snapshot: ModelSnapshot
    inputs_learn: list[bool]  # each one's `requires_grad`
    trained: list[Tensor]
    unread: Set[Hashable]  # the results on which the backward does not depend

    def holds_for(self, replay: Replay, inputs: list[Tensor]) -> bool:
        if self.inputs_learn != [x.requires_grad for x in inputs] or self.parameters != [*map(id, replay.parameters)]:
            return False
        return self.snapshot.difference() is None
