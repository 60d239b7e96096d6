"""What a model has computed of the shared prefixes, and the gradient that is pending on them."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._training.layers.snapshot import ModelSnapshot
from centrifuge._training.prefixes.plan import Node, Plan


class Table(NamedTuple):
    """One tensor's cached rows, [capacity, ...], and the sums of their gradients, in at least fp32."""

    values: Tensor
    pending_grad: Tensor | None


class ModelState(NamedTuple):
    """What the cached rows were computed with."""

    snapshot: ModelSnapshot
    keywords: dict[str, Any]  # the call's plain arguments
    weights: list[Any]  # a sample


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, table: Table) -> Tensor:
        ctx.pending_grad = table.pending_grad
        return table.values.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.pending_grad += gradient
        return None, None


def read(table: Table, learns: bool) -> Tensor:
    """The table's values. If it `learns`, their gradient is added to the pending one."""
    return _Read.apply(table.values.new_empty(0).requires_grad_(learns and table.pending_grad is not None), table)


class AddPendingGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pending_grad: Tensor, slots: Tensor) -> Tensor:
        ctx.pending_grad = pending_grad  # not saved, as offloading would copy it
        ctx.slots = slots
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (gradient + ctx.pending_grad.index_select(0, ctx.slots)).to(gradient.dtype), None, None


class Merge(NamedTuple):
    """Puts the rows that a pass computes among the cached ones. Compiled code calls it, so it holds only tensors."""

    values: Tensor
    slots: Tensor  # of each packed row, or 0 for one of the `rows`
    rows: Tensor
    pending_grad: Tensor | None
    flushed_slots: Tensor  # for each of the rows, the slot whose pending gradient it takes on, or 0

    def __call__(self, x: Tensor) -> Tensor:
        if self.pending_grad is not None:
            x = AddPendingGrad.apply(x, self.pending_grad, self.flushed_slots)
        return self.values.index_select(0, self.slots).to(x.dtype).index_put_((self.rows,), x)  # which saves no x


class PrefixCache:
    """The cached prefixes of one model in one state, such as the reference's, with or without gradient."""

    state: ModelState  # set before the first rows are cached

    def __init__(self, plan: Plan, trains: bool, seed: int) -> None:
        self.plan = plan
        self.trains = trains
        self.seed = seed  # of the prefixes' dropout
        self.tables: dict[Hashable, Table] = {}
        self.prefixes: dict[Node, Any] = {}  # in the place of the tables, for a model that is cut
        self.held: dict[Node, Callable[[], None]] = {}  # what runs its micro-batch again, to flush it out of turn
        self.pending: set[Node] = set()  # that have a pending gradient
        self.shortcuts = frozenset[int]()  # the turns for which every layer's output is cached too
        self.returns_tensors = True  # each layer, bare
        self.turn: int | None = None  # while one of its passes may run a backward

    def table(self, name: Hashable, like: Tensor, has_gradient: bool = True) -> Table:
        """The table of this name, for rows such as those of `like`."""
        if name not in self.tables:
            values = like.new_zeros(self.plan.capacity, *like.shape[1:])
            pending_grad = None
            if has_gradient and self.trains:
                pending_grad = torch.zeros_like(values, dtype=torch.promote_types(like.dtype, torch.float32))
            self.tables[name] = Table(values, pending_grad)
        return self.tables[name]

    def slots_of(self, nodes: list[Node], device: torch.device) -> Tensor:
        slots = self.plan.on(device).slots
        return torch.cat([slots[node] for node in nodes])

    def clear_pending_grad(self, nodes: list[Node]) -> None:
        """Clears the pending gradient of these nodes, once a backward has carried it."""
        if not nodes:
            return
        gradients = [table.pending_grad for table in self.tables.values() if table.pending_grad is not None]
        slots = {device: self.slots_of(nodes, device) for device in {x.device for x in gradients}}
        for gradient in gradients:
            gradient.index_fill_(0, slots[gradient.device], 0)

    def drop_values(self, names: Iterable[Hashable]) -> None:
        """Frees the values of these tables, once no pass will read them. They read as zeros."""
        for name in names:
            values, pending_grad = self.tables[name]
            self.tables[name] = Table(values.new_zeros(()).expand_as(values), pending_grad)

    def release(self, nodes: list[Node]) -> None:
        for node in nodes:
            del self.held[node]
            self.prefixes.pop(node, None)
        if self.held:
            self.clear_pending_grad(nodes)
        else:
            self.tables = {}

    def flush(self) -> None:
        """Flushes all pending gradient by passes of their own, and empties the cache."""
        while self.pending:
            self.held[next(iter(self.pending))]()
        self.release(list(self.held))
