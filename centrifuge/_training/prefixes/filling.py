"""Runs the layers with no graph on the rows that are new to the cache, and stores what later passes need of those."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.rollback import Rollback
from centrifuge._training.layers.attention import BoundCall
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.packing.arguments import Arguments, output_rows, tensors_in
from centrifuge._training.packing.rows import Subset
from centrifuge._training.prefixes.attention import FillingMask
from centrifuge._training.prefixes.dropout import SeededDropout
from centrifuge._training.prefixes.shortcut import output_name
from centrifuge._training.prefixes.split import OUTPUT, CannotShare, Split
from centrifuge._training.prefixes.stream import Stream
from centrifuge._training.strategies.context import Context
from centrifuge._training.strategies.packed_calls import side_outputs

Comparing = Callable[[str, Code], Code]  # has each later call of a named layer's code compared with its first


class Filling:
    """For one pass."""

    def __init__(self, context: Context, split: Split, rows: Subset, comparing: Comparing | None) -> None:
        self._context = context
        self._split = split
        self._rows = context.packer.sliced(rows)
        self._comparing = comparing
        self._stream = Stream(context, self._rows)

    def fill(self, unit: Unit, number: int, arguments: Arguments) -> None:
        """Takes the layer's real arguments. Its keys and values go to the cache, and so does the last one's output."""
        split = self._split
        sides: dict[str, list[Tensor]] = {key: [] for key in side_outputs()}
        writes_attributes = self._context.facts.packable[unit].behaviour.writes_attributes
        with (
            self._stream.call(unit, number, arguments, lambda tree: FillingMask(tree, split, number)) as call,
            Rollback(unit.modules, in_place=False) if writes_attributes else nullcontext(),
        ):
            result = self._run(unit, number, call, sides)
        hidden = self._stream.hidden = tensors_in(result)[0]
        split.cache.returns_tensors &= result is hidden
        for key, values in sides.items():
            for i, x in enumerate(values):
                split.write((key, number, i), self._rows.gathered(output_rows(x, (1, self._rows.count)))[0])
        if unit is self._context.facts.layers[-1]:
            split.write(OUTPUT, self._rows.gathered(hidden)[0])
        elif split.cache.shortcuts:
            split.write(output_name(number), self._rows.gathered(hidden)[0], has_gradient=False)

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
