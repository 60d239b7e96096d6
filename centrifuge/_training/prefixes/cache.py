"""What a model has computed of the shared prefixes, and the gradient that it owes them."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from centrifuge._training.prefixes.plan import Node, Plan
from centrifuge._training.prefixes.tokens import Array


class Table(NamedTuple):
    """One tensor's cached rows, [capacity, ...], and the sums of their gradients, in at least fp32."""

    values: Tensor
    owed: Tensor | None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, table: Table) -> Tensor:
        ctx.owed = table.owed
        return table.values.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.owed += gradient
        return None, None


def read(table: Table, learns: bool) -> Tensor:
    """The table's values. If it `learns`, their gradient is added to what is owed."""
    return _Read.apply(table.values.new_empty(0).requires_grad_(learns and table.owed is not None), table)


class AddOwedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, owed: Tensor, slots: Tensor) -> Tensor:
        ctx.owed, ctx.slots = owed, slots  # not saved, as offloading would copy it
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (gradient + ctx.owed.index_select(0, ctx.slots)).to(gradient.dtype), None, None


class Merge(NamedTuple):
    """Puts the rows that a pass computes among the cached ones. Compiled code calls it, so it holds only tensors."""

    values: Tensor
    slots: Tensor  # of each packed row, or 0 for one of the `rows`
    rows: Tensor
    owed: Tensor | None
    paid: Tensor  # for each of the rows, the slot whose gradient it pays, or 0

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.owed is None else AddOwedGradient.apply(x, self.owed, self.paid)
        return self.values.index_select(0, self.slots).to(x.dtype).index_put_((self.rows,), x)  # which saves no x


def joined(arrays: Iterable[Array]) -> Array:
    return numpy.concatenate([numpy.arange(0), *arrays])


class PrefixCache:
    """The cached prefixes of one model in one state, such as the reference's, with or without gradient."""

    def __init__(self, plan: Plan, trains: bool, seed: int) -> None:
        self.plan, self.trains, self.seed = plan, trains, seed
        self.tables: dict[Hashable, Table] = {}
        self.held: dict[Node, Callable[[], None]] = {}  # what runs its micro-batch again, to pay for it out of turn
        self.owing: set[Node] = set()
        self.layers_with_dropout: set[int] = set()
        self.returns_tensors = True  # each layer, bare
        self.turn: int | None = None  # while one of its passes may run a backward
        self.state: Any = None  # of the model

    def table(self, name: Hashable, like: Tensor, has_gradient: bool = True) -> Table:
        """The table of this name, for rows such as those of `like`."""
        if name not in self.tables:
            values, wide = like.new_zeros(self.plan.capacity, *like.shape[1:]), torch.float32
            owed = torch.zeros_like(values, dtype=torch.promote_types(like.dtype, wide)) if has_gradient else None
            self.tables[name] = Table(values, owed if self.trains else None)
        return self.tables[name]

    def clear_owed(self, nodes: list[Node]) -> None:
        """Clears the gradient that is owed to these nodes, once a backward has carried it."""
        slots = torch.from_numpy(joined(node.slots for node in nodes))
        on_device = {x.values.device: slots for x in self.tables.values()}
        on_device = {device: x.to(device) for device, x in on_device.items()}
        for owed in (x.owed for x in self.tables.values() if nodes and x.owed is not None):
            owed.index_fill_(0, on_device[owed.device], 0)

    def drop_values(self, names: Iterable[Hashable]) -> None:
        """Frees the values of these tables, once no pass will read them. They read as zeros."""
        for name in names:
            values, owed = self.tables[name]
            self.tables[name] = Table(values.new_zeros(()).expand_as(values), owed)

    def release(self, nodes: list[Node]) -> None:
        for node in nodes:
            del self.held[node]
        if self.held:
            self.clear_owed(nodes)
        else:
            self.tables = {}

    def settle(self) -> None:
        """Pays all that is owed by passes of their own, and empties the cache."""
        while self.owing:
            self.held[next(iter(self.owing))]()
        self.release(list(self.held))
