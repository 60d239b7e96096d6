"""One call of a layer, kept so that it can be run again on some of its rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import parameters_of, version_of
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.filtering.replay.plan.script import Script
from centrifuge._training.filtering.replay.player import Player
from centrifuge._training.filtering.replay.tape import CHANGED, Record, ReplayError
from centrifuge._training.ops.rows import Rows
from centrifuge._training.packing.arguments import as_given, by_token, flatten, tensors_in, token_axis
from centrifuge._training.packing.hooks import hooked_among

# The layer's own result, and whatever else it publishes, such as router logits.
Forward = Callable[..., tuple[Any, Any]]


class Arguments(NamedTuple):
    """A layer's `(args, kwargs)`, flattened."""

    tensors: list[Tensor]
    others: list[Any]  # all leaves, with a mark in the place of each tensor
    build: Callable[[Iterator[Any]], Any]
    given: tuple[Any, Any]

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> Arguments:
        leaves = list[Any]()
        build, tensors = flatten((args, kwargs), leaves), [x for x in leaves if isinstance(x, Tensor)]
        return cls(tensors, [Tensor if isinstance(x, Tensor) else x for x in leaves], build, (args, kwargs))

    def rebuilt(self, tensors: Iterable[Tensor]) -> tuple[Any, Any]:
        remaining = iter(tensors)
        return self.build(next(remaining) if x is Tensor else x for x in self.others)


class Call:
    """Holds no activation: those come back through `save_for_backward`, where hooks can move them."""

    def __init__(self, modules: list[nn.Module], forward: Forward, arguments: Arguments) -> None:
        """`modules` is the layer, and then all that is in it."""
        inputs, self._arguments = arguments.tensors, arguments._replace(tensors=[], given=((), {}))
        self.forward, self.shape = forward, tuple(inputs[0].shape[:2])
        self.axes = [token_axis(x, *self.shape) for x in inputs]
        self._modes = [(m, m.training) for m in modules]
        self._hooked = hooked_among(modules[1:])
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
        """The inputs, with those that have an entry for each token as [batch or 1, seq, ...]."""
        return list(map(by_token, inputs, self.axes))

    def leaves(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
        """`by_token`, cut off from their graph. `needed` says which take a gradient."""
        return [x.detach().requires_grad_(need) for x, need in zip(self.by_token(inputs), needed, strict=False)]

    def _on_rows(self, x: Tensor, axis: int | None, rows: Rows) -> tuple[Tensor, Tensor]:
        """A leaf with the kept rows of an input, and the view of it that the layer gets."""
        with torch.no_grad():
            source = (x if axis is None else rows.gather(x)).detach().requires_grad_(x.requires_grad)
        with torch.enable_grad():
            return source, as_given(source[None], axis) if axis else source.view_as(source)

    def note_rewrites(self) -> None:
        """Notes which parameters the forward pass itself has rewritten, as some adapters do. Those are not watched."""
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
        if hooked_among([module for module, _ in self._modes[1:]]) is not self._hooked:
            raise ReplayError(CHANGED)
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
        self,
        inputs: Sequence[Tensor],
        records: dict[Hashable, Record],
        rows: Rows,
        seeds: dict[int, Tensor],
        zeros: bool = True,
    ) -> tuple[Tensor, ...]:
        """The gradients of the inputs that need one, on the rows, and then of `self.trained`.

        `seeds` are those of the outputs.

        With `zeros`, those that these rows do not reach get a gradient too, as an expert with no kept row must.
        """
        outputs, sources = self.replay(inputs, records, rows)
        roots, leaves = [outputs[i] for i in seeds], [*(x for x in sources if x.requires_grad), *self.trained]
        # The parameters' hooks wait for the outer backward to fire them.
        hooks = [(table, dict(table)) for p in self.trained if (table := private.gradient_hooks(p))]
        try:
            for table, _ in hooks:
                table.clear()
            return torch.autograd.grad(
                roots,
                leaves,
                list(map(Tensor.view_as, seeds.values(), roots)),
                allow_unused=True,
                materialize_grads=zeros,
            )
        finally:
            for table, entries in hooks:
                table.update(entries)
