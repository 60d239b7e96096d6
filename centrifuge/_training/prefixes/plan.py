"""The tree of the prefixes that several micro-batches share, and where each lies in the cache."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from centrifuge._runtime import transfers
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.prefixes.finder import key_by_token, sort_by_prefix
from centrifuge._training.prefixes.tokens import Array, Tokens

LEAST_GAIN = 0.05  # of a step's rows. Below this, the cache costs about what it saves


@dataclass(eq=False)
class Node:
    """A run of rows with no fork. A turn is a micro-batch's number."""

    number: int
    length: int
    places: dict[int, Array]  # for each turn that has it: [copies, length]
    slots: Array = field(init=False)  # its rows in the cache

    @property
    def last(self) -> int:
        return max(self.places)


class PlanTensors(NamedTuple):
    """A plan's arrays on a device."""

    slots: dict[Node, Tensor]
    places: dict[tuple[Node, int], Tensor]  # by node and turn
    documents: dict[int, Tensor]  # of each turn that has a node


class _Document(NamedTuple):
    words: Array
    turn: int
    places: Array


def _documents(batches: Sequence[Tokens | None]) -> Iterator[_Document]:
    for turn, tokens in enumerate(batches):
        if tokens is not None:
            yield from map(_Document, tokens.words(), itertools.repeat(turn), tokens.places())


def _nodes(documents: list[_Document], turns: int, is_worth: Callable[[Node], bool]) -> Iterator[Node]:
    """Parents first. Between two turns, the cache holds no more rows than the longest document has."""
    if not documents:
        return
    order, common = sort_by_prefix([key_by_token(each.words) for each in documents])
    documents = [documents[i] for i in order]
    shared = numpy.array(common, dtype=int)
    room = numpy.full(turns, max(len(x.words) for x in documents))
    numbers = itertools.count()

    def branches(start: int, stop: int, least: int) -> list[tuple[int, int]]:
        forks = start + 1 + numpy.flatnonzero(shared[start : stop - 1] < least)
        return [(a, b) for a, b in itertools.pairwise((start, *forks.tolist(), stop)) if b - a > 1]

    pending = [(*branch, 0) for branch in branches(0, len(documents), LEAST_RUN)]
    while pending:
        start, stop, above = pending.pop()
        depth = int(shared[start : stop - 1].min())
        places = defaultdict(list)
        for each in documents[start:stop]:
            places[each.turn].append(each.places[above:depth])
        alive = room[min(places) : max(places)]
        if not len(alive) or alive.min() < depth - above:
            continue
        node = Node(next(numbers), depth - above, {turn: numpy.stack(x) for turn, x in places.items()})
        if is_worth(node):
            alive -= node.length
            above = depth
            yield node
        pending += [(*branch, above) for branch in branches(start, stop, depth + 1)]


class Plan:
    """Slot 0 of the cache is no row's, and stays zero. A run that is not worth a node becomes part of its children."""

    def __init__(self, batches: Sequence[Tokens | None], is_worth: Callable[[Node], bool] = lambda _: True) -> None:
        self.batches = batches
        documents = list(_documents(batches))
        self.nodes: list[list[Node]] = [[] for _ in batches]  # of each turn
        saved = 0
        for node in _nodes(documents, len(batches), is_worth):
            saved += node.length * (len(node.places) - 1)
            for turn in node.places:
                self.nodes[turn].append(node)
        self.pays = saved > 0 and saved >= LEAST_GAIN * sum(len(x.words) for x in documents)
        self.saved = saved if self.pays else 0  # rows
        self.capacity = self._assign_slots()
        self._tensors: dict[torch.device, PlanTensors] = {}

    def on(self, device: torch.device) -> PlanTensors:
        """One upload serves the whole step."""
        if device not in self._tensors:
            slots = {node: node.slots for nodes in self.nodes for node in nodes}
            places = {(node, turn): x for node in slots for turn, x in node.places.items()}
            documents = {turn: x.documents for turn, x in enumerate(self.batches) if x is not None and self.nodes[turn]}
            arrived = iter(transfers.upload([*slots.values(), *places.values(), *documents.values()], device))
            self._tensors[device] = PlanTensors(
                slots={node: next(arrived) for node in slots},
                places={key: next(arrived) for key in places},
                documents={turn: next(arrived) for turn in documents},
            )
        return self._tensors[device]

    def _assign_slots(self) -> int:
        """A node has its slots from its first turn to its last. Returns how many slots that takes."""
        capacity = 1
        free = numpy.arange(0)
        for turn, nodes in enumerate(self.nodes):
            for node in nodes:
                if turn == min(node.places):
                    missing = max(node.length - len(free), 0)
                    free = numpy.append(free, capacity + numpy.arange(missing))
                    capacity += missing
                    node.slots, free = numpy.split(free, [node.length])
            free = numpy.concatenate([free, *(node.slots for node in nodes if node.last == turn)])
        return capacity
