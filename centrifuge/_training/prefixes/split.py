"""Which of a pass's packed rows it computes, and which it takes from the cache."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from centrifuge._training.packing.rows import Packing, Subset
from centrifuge._training.prefixes.cache import Merge, PrefixCache, joined, read
from centrifuge._training.prefixes.plan import Node

OUTPUT, KEPT = "the last layer's output", "the rows that backward_filter kept"
_LEAST_OWN = 2  # so every parameter gets its gradient, and compiled code never meets a size of 0 or 1


class CannotShare(Exception):
    """Why a prefix must be computed again in each micro-batch."""


class Index(NamedTuple):
    """Rows are counted among the packed ones. A row with no slot has 0."""

    own: Tensor  # the rows that the layers run on
    slots: Tensor  # of each packed row that is not one of those
    paid: Tensor  # of each own row whose gradient is owed
    new: Tensor  # the rows that this pass puts into the cache
    new_slots: Tensor
    old: Tensor  # the rows that are there already
    old_slots: Tensor
    all_slots: Tensor  # of each packed row


class Split:
    """A pass's rows, split into cached ones and its own.

    With `settles`, the pass pays for all that the cache holds of it, whatever turns are still to come.
    """

    def __init__(self, cache: PrefixCache, turn: int, packing: Packing, settles: bool = False) -> None:
        self.cache, self.turn, self.packing, source = cache, turn, packing, packing.source.flatten().cpu().numpy()
        nodes = [node for node in cache.plan.nodes[turn] if node in cache.held or not (settles or node.last == turn)]
        copies = {node: source[node.places[turn]] for node in nodes}
        if any((rows != rows[0]).any() for rows in copies.values()):
            raise CannotShare("its copies within one micro-batch differ")
        self.rows = {node: rows[0] for node, rows in copies.items()}
        self.paying = [node for node in nodes if cache.trains and (settles or node.last == turn)]
        self.filling = [node for node in nodes if node not in cache.held]
        self.reading = [node for node in nodes if node not in self.paying]
        slots, paid, new = map(self._slots, (self.reading, self.paying, self.filling))
        every = slots + paid
        self.is_all_cached = bool(slots.all())
        if (slots == 0).sum() < _LEAST_OWN:
            slots[-_LEAST_OWN:] = 0
        own, filled, old = map(numpy.flatnonzero, (slots == 0, new, every - new))
        parts = own, slots, paid[own], filled, new[filled], old, every[old], every
        self._index = {torch.device("cpu"): Index(*map(torch.from_numpy, parts))}
        index = self.index(packing.device)
        self.own, self.new = Subset(packing, index.own), Subset(packing, index.new) if len(filled) else None
        self.cached = int(((slots != 0) & (new == 0)).sum())  # rows that are not computed at all
        self.filled = packing.count - len(own) - self.cached
        self.is_in_backward = False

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
        return Merge(
            read(table, learns), index.slots, index.own, None if table.owed is None else table.owed.data, index.paid
        )

    def read_all(self, name: Hashable) -> Tensor:
        table = self.cache.tables[name]
        return read(table, torch.is_grad_enabled())[self.index(table.values.device).all_slots]

    def differs(self, name: Hashable, x: Tensor) -> Tensor:
        """Whether an input's packed rows are not those that the cache was computed from. Notes its new rows."""
        index, x = self.index(x.device), x.detach()
        known = self.cache.tables.get(name)
        if len(index.old) and (known is None or (known.values.shape[1:], known.values.dtype) != (x.shape[1:], x.dtype)):
            return x.new_ones((), dtype=torch.bool)
        wanted, found = self.write(name, x.index_select(0, index.new), False)[index.old_slots], x[index.old]
        if not (x.is_floating_point() or x.is_complex()) or not found.numel():
            return (found != wanted).any()
        rounding = 4 * torch.finfo(x.dtype).eps  # a table of positions may round otherwise at another length
        return ((found - wanted).abs() > rounding * wanted.abs().amax()).any()

    def on_batch(self, own: Tensor) -> Tensor:
        """A mask of the own rows, as [batch, seq]."""
        return self.own.expand(own[None].to(self.packing.device))

    def owed_rows(self, name: Hashable) -> Tensor:
        """[batch, seq]: the rows that this pass pays for, and that have gradient in this table."""
        if (table := self.cache.tables.get(name)) is None or table.owed is None:
            return torch.zeros_like(self.packing.present)
        owed = table.owed.reshape(len(table.owed), -1).ne(0).any(1)
        return self.on_batch(owed[self.index(owed.device).paid])
