"""Runs the layers with no graph on the rows that are new to the cache, and stores what later passes need of those."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.rollback import Rollback
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.attention import BoundCall
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.arguments import Arguments, first_tensor, mapped, output_rows, tensors_in
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.rows import Subset
from centrifuge._training.prefixes.attention import FillingMask
from centrifuge._training.prefixes.dropout import SeededDropout
from centrifuge._training.prefixes.split import OUTPUT, CannotShare, Split
from centrifuge._training.probe.conditions import isolated
from centrifuge._training.strategies.context import Context
from centrifuge._training.strategies.packed_calls import side_outputs

Comparing = Callable[[str, Code], Code]  # has each later call of a named layer's code compared with its first


def _unreadable() -> Tensor:
    raise AssertionError("the new rows go to the next layer alone")


class Filling:
    """For one pass. No hook sees these calls, so a layer's hooks fire once in a pass, as FSDP needs."""

    def __init__(self, context: Context, split: Split, rows: Subset, comparing: Comparing | None) -> None:
        self._context = context
        self._split = split
        self._rows = context.packer.sliced(rows)
        self._comparing = comparing
        self._hidden: Tensor | None = None  # of the new rows, from the layer before

    def fill(self, unit: Unit, number: int, arguments: Arguments) -> None:
        """Takes the layer's real arguments. Its keys and values go to the cache, and so does the last one's output."""
        split = self._split
        sides: dict[str, list[Tensor]] = {key: [] for key in side_outputs()}
        with torch.no_grad(), isolated(first_tensor(arguments).device), ExitStack() as stack:
            stack.enter_context(parallelism.whole_weights(unit.with_wrappers, reshards=False))
            for following in self._context.facts.layers[number + 1 : number + 2]:  # to overlap with this layer
                parallelism.start_gathering(following.with_wrappers)
            if self._context.facts.packable[unit].behaviour.writes_attributes:
                stack.enter_context(Rollback(unit.modules, in_place=False))
            result = self._run(unit, number, self._bound(unit, number, arguments), sides)
        self._hidden = tensors_in(result)[0]
        split.cache.returns_tensors &= result is self._hidden
        for key, values in sides.items():
            for i, x in enumerate(values):
                split.write((key, number, i), self._rows.gathered(output_rows(x, (1, self._rows.count)))[0])
        if unit is self._context.facts.layers[-1]:
            split.write(OUTPUT, self._rows.gathered(self._hidden)[0])

    def _bound(self, unit: Unit, number: int, arguments: Arguments) -> BoundCall:
        context = self._context
        if self._hidden is not None:
            given = first_tensor(arguments)
            new = LazyBatch.of(self._hidden, self._rows, _unreadable)
            arguments = mapped(arguments, lambda x: new if x is given else x)
        packed = context.packer.pack_for(self._rows, arguments, trusted=True)

        def make_mask(original: object, spans: Spans) -> FillingMask:
            return FillingMask(context.tree_mask(original, spans), self._split, number)

        return context.binder.bind(unit.module.forward, packed, make_mask)

    def _run(self, unit: Unit, number: int, call: BoundCall, sides: dict[str, list[Tensor]]) -> Any:
        code, args, kwargs = call
        if self._context.facts.packable[unit].behaviour.has_dropout:
            dropout = SeededDropout(self._split, self._rows, self._split.filling, number, sees_checkpoints=False)
            code, args = dropout.run, (code, *args)
        if self._comparing is not None:
            code = self._comparing(unit.name, code)
        collector = private.output_collector()
        token = collector.set(sides)
        try:
            random_state = RandomState.of(self._rows.device)
            result = code(*args, **kwargs)
            if random_state.has_moved():
                raise CannotShare(f"{unit.name} draws random numbers that cannot be drawn again")
            if self._comparing is not None:  # no checkpoint computes these rows a second time
                collector.set(None)
                code(*args, **kwargs)
            return result
        finally:
            collector.reset(token)
