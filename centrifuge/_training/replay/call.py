"""One call of a layer, kept so that it can be run again on some of its rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import parameters_of, pytree, version_of
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.ops.rows import Rows
from centrifuge._training.replay.plan.script import Script
from centrifuge._training.replay.player import Player
from centrifuge._training.replay.tape import CHANGED, Record, ReplayError

# The layer's own result, and whatever else it publishes, such as router logits.
Forward = Callable[..., tuple[Any, Any]]


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def token_axis(x: Tensor, batch: int, seq: int) -> int | None:
    """Where an argument has an entry for each token. Position tables come in three layouts."""
    shape = x.shape
    if len(shape) > 1 and shape[1] == seq and shape[0] in (1, batch):
        return 1
    if x.requires_grad:
        return None
    if shape[:1] == (seq,):
        return 0
    return 2 if len(shape) == 4 and shape[2] == seq and shape[0] in (1, batch) else None


def by_token(x: Tensor, axis: int | None) -> Tensor:
    return x[None] if axis == 0 else x.transpose(1, 2) if axis == 2 else x


def as_sequence(rows: Tensor, axis: int | None) -> Tensor:
    """The reverse, for some rows."""
    return rows[None].transpose(1, axis) if axis else rows.view_as(rows)


def output_rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[:2] == shape and x.dim() > 2:
        return x
    if x.dim() > 1 and len(x) == shape[0] * shape[1]:
        return x.unflatten(0, shape)
    raise ReplayError(f"it returns a tensor of shape {list(x.shape)}, which has no row for each token")


class Arguments(NamedTuple):
    """A layer's `(args, kwargs)`, flattened."""

    tensors: list[Tensor]
    others: dict[int, Any]  # by their place among all leaves
    structure: pytree.TreeSpec
    given: tuple[Any, Any]

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> Arguments:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        others = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
        return cls([x for i, x in enumerate(leaves) if i not in others], others, structure, (args, kwargs))

    def rebuilt(self, tensors: Iterable[Tensor]) -> tuple[Any, Any]:
        remaining, places = iter(tensors), range(self.structure.num_leaves)
        return self.structure.unflatten([self.others[i] if i in self.others else next(remaining) for i in places])


class Call:
    """Holds no activation: those come back through `save_for_backward`, where hooks can move them."""

    def __init__(self, modules: list[nn.Module], forward: Forward, arguments: Arguments) -> None:
        """`modules` is the layer, and then all that is in it."""
        inputs, self._arguments = arguments.tensors, arguments._replace(tensors=[], given=((), {}))
        self.forward, self.shape = forward, tuple(inputs[0].shape[:2])
        self.axes = [token_axis(x, *self.shape) for x in inputs]
        self._modes = [(m, m.training) for m in modules]
        self._slots = [(m, name, p) for m in modules for name, p in parameters_of(m).items() if p is not None]
        self.parameters = list({id(p): p for _, _, p in self._slots}.values())
        self.buffers = [x for own in map(private.buffers_of, modules) if own for x in own.values() if x is not None]
        self.numbering = {id(p): i for i, p in enumerate(self.parameters)}
        self._watched, self._versions = self.parameters, [*map(version_of, self.parameters)]
        self.trained: list[Tensor] = []  # the parameters that the forward pass reached
        self.constants: set[float] = set()  # the numbers that it computed with
        kind = inputs[0].device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def script(self, inputs: list[Tensor]) -> Script:
        """An empty one, which knows each tensor from outside by all that does not change with the batch."""
        names: dict[int, Hashable] = {}
        for i, x in enumerate((*self.parameters, *self.buffers)):
            names[id(x)] = "held", i, x.dtype, x.shape, x.requires_grad
        for i, (x, axis) in enumerate(zip(inputs, self.axes, strict=True)):
            shape = x.shape if axis is None else (x.shape[1:axis], x.shape[axis + 1 :])
            names[id(x)] = "input", i, axis, x.dtype, shape, x.requires_grad
        script = Script(self.shape, names)
        script.lines.append((len(self.parameters), len(self.buffers), len(inputs)))  # a plan finds them by place
        return script

    def by_token(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Those with an entry for each token as [batch or 1, seq, ...]."""
        return list(map(by_token, inputs, self.axes))

    def leaves(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
        """`by_token`, cut off from their graph. `needed` says which take a gradient."""
        return [x.detach().requires_grad_(need) for x, need in zip(self.by_token(inputs), needed, strict=False)]

    def _on_rows(self, x: Tensor, axis: int | None, rows: Rows) -> tuple[Tensor, Tensor]:
        """A leaf with the kept rows of an input, and the view of it that the layer gets."""
        with torch.no_grad():
            source = (x if axis is None else rows.gather(x)).detach().requires_grad_(x.requires_grad)
        with torch.enable_grad():
            return source, as_sequence(source, axis)

    def note_rewrites(self) -> None:
        """After the forward pass. A parameter that the layer itself rewrites, as some adapters do, is not watched."""
        if (versions := [*map(version_of, self.parameters)]) != self._versions:
            self._watched = [p for p, a, b in zip(self.parameters, versions, self._versions, strict=True) if a == b]
            self._versions = [*map(version_of, self._watched)]

    def check_parameters(self) -> None:
        if self._versions != [*map(version_of, self._watched)]:
            raise ReplayError("a parameter was changed in place after the forward pass; step after the backward")
        if not all(p.requires_grad for p in self.trained):
            raise ReplayError(CHANGED)

    def replay(
        self,
        inputs: Sequence[Tensor],
        records: dict[Hashable, Record],
        rows: Rows,
        player: Callable[..., Player] = Player,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the layer on `rows` of inputs from `leaves`. Returns its outputs, and its inputs as leaves."""
        sources, given = zip(*map(self._on_rows, inputs, self.axes, [rows] * len(inputs)), strict=True)
        args, kwargs = self._arguments.rebuilt(given)
        slots = ((parameters_of(module), name, p) for module, name, p in self._slots)
        modes = ((vars(module), "training", training) for module, training in self._modes)
        with (
            all_swapped((table, name, x) for table, name, x in (*slots, *modes) if table[name] is not x),
            torch.enable_grad(),
            torch.autocast(*self.autocast, cache_enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # hides it from offloading hooks
            player(rows, self.numbering, records) as tape,
        ):
            outputs = tensors_in(self.forward(*args, **kwargs))
        if tape.unplayed or not tape.script.floats <= self.constants:
            raise ReplayError(CHANGED)
        return outputs, list(sources)

    def gradients(
        self, inputs: Sequence[Tensor], records: dict[Hashable, Record], rows: Rows, seeds: dict[int, Tensor]
    ) -> tuple[Tensor, ...]:
        """Of the inputs that need one, on the rows, and then of `self.trained`. `seeds` are those of the outputs."""
        outputs, sources = self.replay(inputs, records, rows)
        roots, leaves = [outputs[i] for i in seeds], [*(x for x in sources if x.requires_grad), *self.trained]
        # The parameters' hooks wait for the outer backward to fire them.
        hooks = [(table, dict(table)) for p in self.trained if (table := private.gradient_hooks(p))]
        try:
            for table, _ in hooks:
                table.clear()
            return torch.autograd.grad(
                roots, leaves, list(map(Tensor.view_as, seeds.values(), roots)), materialize_grads=True
            )
        finally:
            for table, entries in hooks:
                table.update(entries)
