"""Picks where one micro-batch is cut. This reads its arguments and changes nothing."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

from centrifuge._training.cuts.costs import Costs
from centrifuge._training.cuts.sequences import Sequence
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.prefixes.finder import sort_by_prefix
from centrifuge._training.prefixes.plan import Node

LEAST_WIDTH = 2  # one token alone would take a model's decoding kernels, which have no backward


@dataclass(eq=False)
class Segment:
    """One call of the backbone, on the tokens from `start` to `stop` of some sequences."""

    rows: list[list[int]]  # for each row of the call, the numbers of the sequences that it stands for
    start: int
    stop: int
    parent: "Segment | None" = None  # from whose cache it goes on
    node: Node | None = None  # if other micro-batches have this prefix too
    children: list["Segment"] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.parent is not None:
            assert self.parent.stop == self.start
            self.parent.children.append(self)

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def leaves_cache(self) -> bool:
        return bool(self.children) or self.node is not None

    def parent_rows(self) -> list[int]:
        """For each row, the row of the parent's cache that it goes on from."""
        assert self.parent is not None
        row_of = {number: row for row, numbers in enumerate(self.parent.rows) for number in numbers}
        return [row_of[numbers[0]] for numbers in self.rows]


class Schedule(NamedTuple):
    segments: list[Segment]  # parents first
    cost: float  # of those that are no node

    @property
    def shares(self) -> bool:
        return any(x.node is not None or any(len(numbers) > 1 for numbers in x.rows) for x in self.segments)


class _Chain(NamedTuple):
    """Sequences that are all cut at the same places."""

    numbers: list[int]  # sorted by their tokens
    common: list[int]  # the length that each shares with the next
    bounds: list[int]  # of the segments
    cost: float


class _Scheduler:
    def __init__(self, sequences: list[Sequence], keys: list[bytes], costs: Costs) -> None:
        self.sequences = sequences
        self.keys = keys
        self.costs = costs

    def chain(self, numbers: list[int], start: int) -> _Chain:
        """The cheapest cuts. Each lies where two sequences part, or where one ends."""
        order, common = sort_by_prefix([self.keys[i] for i in numbers])
        numbers = [numbers[i] for i in order]
        own = [self.sequences[i] for i in numbers]
        lengths = numpy.array([each.length for each in own])
        end = int(lengths.max())
        least = max(start + LEAST_WIDTH, *(each.least_cut for each in own))
        cuts = sorted({x for x in (*common, *lengths.tolist()) if least <= x <= end - LEAST_WIDTH})
        bounds = numpy.array([start, *cuts, end])

        # A segment from one bound to a later one has a row for each sequence that is unfinished, and is no copy.
        unfinished = (lengths > bounds[:, None]).sum(1)
        is_copy = numpy.array(common, dtype=int) >= bounds[:, None]
        placeholders = numpy.array([each.placeholders if start == 0 else 0 for each in own])
        towers = self.costs.tower * (placeholders.sum() - is_copy @ placeholders[1:])
        best = numpy.zeros(len(bounds))
        before = [0] * len(bounds)
        for i in range(1, len(bounds)):
            options = best[:i] + (unfinished[:i] - is_copy[i].sum()) * (bounds[i] - bounds[:i]) + self.costs.call
            options[0] += towers[i]
            if bounds[i] < end:  # only a last segment can be filled up
                options[bounds[i] - bounds[:i] < LEAST_WIDTH] = numpy.inf
            before[i] = int(options.argmin())
            best[i] = options[before[i]]
        chosen = [len(bounds) - 1]
        while chosen[-1]:
            chosen.append(before[chosen[-1]])
        return _Chain(numbers, common, bounds[chosen[::-1]].tolist(), float(best[-1]))

    def chains(self, numbers: list[int], start: int) -> list[_Chain]:
        """One for all. Or, if that is cheaper, one for each group with a prefix, and one for the rest."""
        together = self.chain(numbers, start)
        groups = _runs(together.numbers, [length >= start + LEAST_RUN for length in together.common])
        rest = [group[0] for group in groups if len(group) == 1]
        groups = [group for group in (*(x for x in groups if len(x) > 1), rest) if group]
        if len(groups) == 1:
            return [together]
        apart = [self.chain(group, start) for group in groups]
        return apart if sum(each.cost for each in apart) < together.cost else [together]

    def segments(self, chain: _Chain, parent: Segment | None) -> list[Segment]:
        found = []
        for start, stop in itertools.pairwise(chain.bounds):
            rows = _runs(chain.numbers, [length >= stop for length in chain.common])
            rows = [numbers for numbers in rows if self.sequences[numbers[0]].length > start]
            parent = Segment(rows, start, max(stop, start + LEAST_WIDTH), parent)
            found.append(parent)
        return found


def _runs(numbers: list[int], joins_next: list[bool]) -> list[list[int]]:
    runs = [[numbers[0]]]
    for number, joins in zip(numbers[1:], joins_next, strict=True):
        if joins:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def in_one_chain(sequences: list[Sequence], keys: list[bytes], costs: Costs) -> Schedule:
    """For sequences of one length. Each segment then stands for all of them."""
    scheduler = _Scheduler(sequences, keys, costs)
    chain = scheduler.chain(list(range(len(sequences))), 0)
    return Schedule(scheduler.segments(chain, None), chain.cost)


def sequences_at(node: Node, turn: int, sequences: list[Sequence]) -> list[int]:
    """The numbers of the sequences that have this node."""
    starts = [each.start for each in sequences]
    return (numpy.searchsorted(starts, node.places[turn][:, 0], side="right") - 1).tolist()


def schedule(sequences: list[Sequence], keys: list[bytes], nodes: list[Node], turn: int, costs: Costs) -> Schedule:
    """Each of the `nodes` becomes a segment. They are listed parents first. The rest is cut wherever that pays."""
    segments = []
    reached: list[Segment | None] = [None] * len(sequences)  # by each sequence, so far
    for node in nodes:
        numbers = sequences_at(node, turn, sequences)
        parent = reached[numbers[0]]
        start = 0 if parent is None else parent.stop
        segments.append(Segment([numbers], start, start + node.length, parent, node))
        for number in numbers:
            reached[number] = segments[-1]

    unfinished = defaultdict(list)
    for number, parent in enumerate(reached):
        if sequences[number].length > (0 if parent is None else parent.stop):
            unfinished[parent].append(number)
    scheduler = _Scheduler(sequences, keys, costs)
    cost = 0.0
    for parent, numbers in unfinished.items():
        for chain in scheduler.chains(numbers, 0 if parent is None else parent.stop):
            segments += scheduler.segments(chain, parent)
            cost += chain.cost
    return Schedule(segments, cost)
