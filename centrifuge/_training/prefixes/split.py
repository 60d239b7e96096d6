"""Which of a pass's packed rows it computes, and which it takes from the cache."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime.transfers import Numbers
from centrifuge._training.packing.rows import Packing, Subset
from centrifuge._training.prefixes.cache import Merge, PrefixCache, read
from centrifuge._training.prefixes.plan import Node

OUTPUT = "the last layer's output"
_NAMED = "the tokens that backward_filter kept"
CHECKED = 16  # flushed rows that a shortcut computes anyway, to find out if the model has changed
_LEAST_OWN = 2  # so every parameter gets its gradient, and compiled code never meets a size of 0 or 1


class CannotShare(Exception):
    """Why a prefix must be computed again in each micro-batch."""


class Index(NamedTuple):
    """Rows are counted among the packed ones. A row with no slot has 0."""

    own: Tensor  # the rows that the layers run on
    slots: Tensor  # of each packed row that is not one of those
    flushed_slots: Tensor  # of each own row whose pending gradient this pass flushes
    new: Tensor  # the rows that this pass puts into the cache
    new_slots: Tensor
    old: Tensor  # the rows that are there already
    old_slots: Tensor
    all_slots: Tensor  # of each packed row


def _length(nodes: list[Node]) -> int:
    return sum(node.length for node in nodes)


def _where(mask: Tensor, count: int) -> Tensor:
    """The rows at which it holds. If the plan is not this batch's, they are some rows, and `check` will raise."""
    return torch.nonzero_static(mask, size=count, fill_value=0)[:, 0]


class Split:
    """A pass's rows, split into cached ones and its own.

    It is worked out on the device, in sizes that the plan gives. So nothing waits before `check`.
    With `flushes_all`, the pass flushes all that the cache holds of it, whatever turns are still to come.
    """

    own: Subset  # these five are set by `check`
    new: Subset | None
    unknown: Subset | None  # under a shortcut, the rows that the forward computes
    reused: int  # rows that are not computed at all
    filled: int

    def __init__(self, cache: PrefixCache, turn: int, packing: Packing, flushes_all: bool = False) -> None:
        self.cache = cache
        self.turn = turn
        self.packing = packing
        ending = {node for node in cache.plan.nodes[turn] if flushes_all or node.last == turn}
        nodes = [node for node in cache.plan.nodes[turn] if node in cache.held or node not in ending]
        self.flushing = [node for node in nodes if cache.trains and node in ending]  # computed under autograd
        self.reading = [node for node in nodes if node not in self.flushing]
        self.filling = [node for node in nodes if node not in cache.held]  # computed with no graph, and then read
        self.is_all_cached = _length(self.reading) == packing.count

        places = cache.plan.on(packing.device).places
        copies = {node: packing.source.take(places[node, turn]) for node in nodes}
        self.rows = {node: rows[0].clamp(min=0) for node, rows in copies.items()}  # among the packed ones
        index = self._new_index()
        self._index = {packing.device: index}

        faults = [(rows != self.rows[node]).any() for node, rows in copies.items()]
        faults.append(index.all_slots.count_nonzero() != _length(nodes))
        is_new = torch.zeros_like(index.slots, dtype=torch.bool).index_fill_(0, index.new, True)
        self._unknown = None
        self.is_last_use = not self.reading and len(self.flushing) == len(cache.held)
        if turn in cache.shortcuts and self.is_last_use and _length(self.flushing) > CHECKED:
            is_cached = index.all_slots != 0
            self._unknown = ~is_cached | (is_cached.cumsum(0) <= CHECKED)
        self.numbers = Numbers(
            torch.stack(faults).any(),
            packing.count_in_batch(index.slots == 0),
            packing.count_in_batch(is_new),
            ((index.slots != 0) & ~is_new).sum(),
            *(() if self._unknown is None else [packing.count_in_batch(self._unknown)]),
        )

    def _slots(self, nodes: list[Node]) -> Tensor:
        slots = torch.zeros(self.packing.count, dtype=torch.int64, device=self.packing.device)
        if nodes:
            rows = torch.cat([self.rows[node] for node in nodes])
            slots.index_copy_(0, rows, self.cache.slots_of(nodes, self.packing.device))
        return slots

    def _new_index(self) -> Index:
        read_slots = self._slots(self.reading)
        flushed_slots = self._slots(self.flushing)
        new_slots = self._slots(self.filling)
        all_slots = read_slots + flushed_slots
        own_count = self.packing.count - _length(self.reading)
        if own_count < _LEAST_OWN:  # the last cached rows make up the number
            own_count = _LEAST_OWN
            read_slots.index_fill_(0, (read_slots == 0).byte().argsort(stable=True)[-_LEAST_OWN:], 0)
        own = _where(read_slots == 0, own_count)
        new = _where(new_slots != 0, _length(self.filling))
        old = _where(all_slots != new_slots, _length(self.reading + self.flushing) - _length(self.filling))
        return Index(own, read_slots, flushed_slots[own], new, new_slots[new], old, all_slots[old], all_slots)

    def check(self) -> None:
        """Reads the `numbers`. Raises unless the batch's copies are those of the plan."""
        differs, own_in_batch, new_in_batch, self.reused, *unknown_in_batch = self.numbers.read()
        if differs:
            raise CannotShare("the prefix's copies within one micro-batch differ")
        index = self.index(self.packing.device)
        self.own = Subset(self.packing, index.own, own_in_batch)
        self.new = Subset(self.packing, index.new, new_in_batch) if self.filling else None
        self.unknown = None
        if self._unknown is not None:
            count = self.packing.count - _length(self.flushing) + CHECKED
            self.unknown = Subset(self.packing, _where(self._unknown, count), *unknown_in_batch)
        self.filled = self.packing.count - self.own.count - self.reused

    def index(self, device: torch.device) -> Index:
        if device not in self._index:
            self._index[device] = Index(*(x.to(device) for x in self._index[self.packing.device]))
        return self._index[device]

    def flushed_among_own(self, device: torch.device) -> Tensor:
        return _where(self.index(device).flushed_slots != 0, _length(self.flushing))

    def write(self, name: Hashable, x: Tensor, has_gradient: bool = True) -> Tensor:
        """Takes the new rows, and returns the table's values."""
        values = self.cache.table(name, x, has_gradient).values
        return values.index_copy_(0, self.index(x.device).new_slots, x.detach().to(values.dtype))

    def merge(self, name: Hashable, learns: bool) -> Merge:
        table = self.cache.tables[name]
        index = self.index(table.values.device)
        pending_grad = None if table.pending_grad is None else table.pending_grad.data
        return Merge(read(table, learns), index.slots, index.own, pending_grad, index.flushed_slots)

    def among_cached(self, name: Hashable, rows: Subset, x: Tensor) -> Tensor:
        """All packed rows: `x` for those `rows`, and the table's values for the others."""
        known = self.cache.tables[name].values.index_select(0, self.index(x.device).all_slots)
        return known.to(x.dtype).index_put_((rows.rows.to(x.device),), x)

    def read_all(self, name: Hashable) -> Tensor:
        table = self.cache.tables[name]
        return read(table, torch.is_grad_enabled())[self.index(table.values.device).all_slots]

    def differs(self, name: Hashable, x: Tensor) -> Tensor:
        """Whether an input's packed rows are not those that the cache was computed from. Notes its new rows."""
        index = self.index(x.device)
        known = self.cache.tables.get(name)
        if len(index.old) and (known is None or (known.values.shape[1:], known.values.dtype) != (x.shape[1:], x.dtype)):
            return x.new_ones((), dtype=torch.bool)
        wanted = self.write(name, x.index_select(0, index.new), False)[index.old_slots]
        found = x[index.old]
        if not (x.is_floating_point() or x.is_complex()) or not found.numel():
            return (found != wanted).any()
        rounding = 4 * torch.finfo(x.dtype).eps  # a table of positions may round otherwise at another length
        return ((found - wanted).abs() > rounding * wanted.abs().amax()).any()

    def note_named(self, rows: Tensor) -> None:
        """Notes which cached rows are in this mask [batch, seq], for the pass that flushes them."""
        named = self.packing.take(rows)[0]
        slots = self.index(rows.device).slots
        counts = self.cache.table(_NAMED, named.float()).pending_grad
        assert counts is not None
        counts.index_add_(0, slots, (named & (slots != 0)).float())

    def _on_batch(self, own: Tensor) -> Tensor:
        """A mask of the own rows, as [batch, seq]."""
        return self.own.expand(own[None].to(self.packing.device))

    def flushed_rows(self) -> Tensor | None:
        return self._on_batch(self.index(self.packing.device).flushed_slots != 0) if self.flushing else None

    def rows_kept_earlier(self) -> Tensor | None:
        if not self.flushing:
            return None
        rows = torch.zeros_like(self.packing.present)
        for name in (OUTPUT, _NAMED):
            table = self.cache.tables.get(name)
            if table is not None and table.pending_grad is not None:
                has_gradient = table.pending_grad.reshape(len(table.values), -1).ne(0).any(1)
                rows |= self._on_batch(has_gradient[self.index(has_gradient.device).flushed_slots])
        return rows
