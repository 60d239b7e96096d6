"""Which of a pass's packed rows it computes, and which it takes from the cache."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from centrifuge._training.packing.rows import Packing, Subset
from centrifuge._training.prefixes.cache import Merge, PrefixCache, joined, read
from centrifuge._training.prefixes.plan import Node

OUTPUT = "the last layer's output"
_NAMED = "the rows that backward_filter kept"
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


class Split:
    """A pass's rows, split into cached ones and its own.

    With `flushes_all`, the pass flushes all that the cache holds of it, whatever turns are still to come.
    """

    def __init__(self, cache: PrefixCache, turn: int, packing: Packing, flushes_all: bool = False) -> None:
        self.cache = cache
        self.turn = turn
        self.packing = packing
        ending = {node for node in cache.plan.nodes[turn] if flushes_all or node.last == turn}
        nodes = [node for node in cache.plan.nodes[turn] if node in cache.held or node not in ending]
        source = packing.source.flatten().cpu().numpy()
        copies = {node: source[node.places[turn]] for node in nodes}
        if any((rows != rows[0]).any() for rows in copies.values()):
            raise CannotShare("its copies within one micro-batch differ")
        self.rows = {node: rows[0] for node, rows in copies.items()}  # among the packed ones
        self.flushing = [node for node in nodes if cache.trains and node in ending]  # computed under autograd
        self.reading = [node for node in nodes if node not in self.flushing]
        self.filling = [node for node in nodes if node not in cache.held]  # computed with no graph, and then read

        read_slots = self._slots(self.reading)
        flushed_slots = self._slots(self.flushing)
        new_slots = self._slots(self.filling)
        all_slots = read_slots + flushed_slots
        self.is_all_cached = bool(read_slots.all())
        if (read_slots == 0).sum() < _LEAST_OWN:
            read_slots[-_LEAST_OWN:] = 0
        own = numpy.flatnonzero(read_slots == 0)
        new = numpy.flatnonzero(new_slots)
        old = numpy.flatnonzero(all_slots - new_slots)
        parts = own, read_slots, flushed_slots[own], new, new_slots[new], old, all_slots[old], all_slots
        self._index = {torch.device("cpu"): Index(*map(torch.from_numpy, parts))}

        index = self.index(packing.device)
        self.own = Subset(packing, index.own)
        self.new = Subset(packing, index.new) if len(new) else None
        self.reused = int(((read_slots != 0) & (new_slots == 0)).sum())  # rows that are not computed at all
        self.filled = packing.count - len(own) - self.reused

    def _slots(self, nodes: list[Node]) -> numpy.ndarray:
        slots = numpy.zeros(self.packing.count, dtype=numpy.int64)
        slots[joined(self.rows[node] for node in nodes)] = joined(node.slots for node in nodes)
        return slots

    def index(self, device: torch.device) -> Index:
        if device not in self._index:
            self._index[device] = Index(*(x.to(device) for x in self._index[torch.device("cpu")]))
        return self._index[device]

    def write(self, name: Hashable, x: Tensor, has_gradient: bool = True) -> Tensor:
        """Takes the new rows, and returns the table's values."""
        values = self.cache.table(name, x, has_gradient).values
        return values.index_copy_(0, self.index(x.device).new_slots, x.detach().to(values.dtype))

    def merge(self, name: Hashable, learns: bool) -> Merge:
        table = self.cache.tables[name]
        index = self.index(table.values.device)
        pending_grad = None if table.pending_grad is None else table.pending_grad.data
        return Merge(read(table, learns), index.slots, index.own, pending_grad, index.flushed_slots)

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
