"""Takes some of a pass's rows through the layers, beside the rows that the model itself hands on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from centrifuge._training.layers import parallelism
from centrifuge._training.layers.attention import BoundCall, TreeMask
from centrifuge._training.layers.unit import Unit
from centrifuge._training.packing.arguments import Arguments, first_tensor, mapped
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.rows import Packing
from centrifuge._training.probe.conditions import isolated
from centrifuge._training.strategies.context import Context


def _unreadable() -> Tensor:
    raise AssertionError("these rows go to the next layer alone")


class Stream:
    """For one pass. No hook sees its calls, so a layer's hooks fire once in a pass, as FSDP needs."""

    def __init__(self, context: Context, rows: Packing) -> None:
        self._context = context
        self.rows = rows
        self.hidden: Tensor | None = None  # the result of the layer before

    @contextmanager
    def call(
        self, unit: Unit, number: int, arguments: Arguments, make_mask: Callable[[TreeMask], TreeMask]
    ) -> Iterator[BoundCall]:
        """The call of a layer on these rows, from its real arguments. Run it inside the context."""
        context = self._context
        given = first_tensor(arguments)
        if self.hidden is not None:
            hidden = LazyBatch.of(self.hidden, self.rows, _unreadable)
            arguments = mapped(arguments, lambda x: hidden if x is given else x)
        with torch.no_grad(), isolated(given.device), parallelism.whole_weights(unit.with_wrappers, reshards=False):
            for following in context.facts.layers[number + 1 : number + 2]:  # to overlap with this layer
                parallelism.start_gathering(following.with_wrappers)
            packed = context.packer.pack_for(self.rows, arguments, trusted=True)
            yield context.binder.bind(
                unit.module.forward, packed, lambda original, spans: make_mask(context.tree_mask(original, spans))
            )
