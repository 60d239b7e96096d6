"""Finds groups of sequences with like prefixes, and deals micro-batches out to ranks by their distinct rows."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import numpy

from centrifuge._training.prefixes.finder import BLOCK, common_length, key_by_block, key_by_token, sort_by_prefix
from centrifuge._training.prefixes.tokens import Array, Tokens

_SWAPS = 4  # at most, for each rank
_PARTNERS = 8  # the least loaded ranks, with which the most loaded one tries to swap


def groups(keys: Sequence[bytes], size: int, common: int) -> list[list[int]]:
    """Groups of at most `size`, cut from the sorted `keys` so that the fewest shared blocks are lost.

    The first `common` blocks do not count, as any neighbour would share them.
    """
    order, with_next = sort_by_prefix(keys)
    losses = [0, *(max(length - common, 0) for length in with_next), 0]  # by a cut at each place
    totals = [0]  # lost by the best cuts up to each place
    before = [0]  # the cut before, among those
    best = deque([0])  # the candidates for that, within reach
    for place in range(1, len(keys) + 1):
        if best[0] < place - size:
            best.popleft()
        totals.append(totals[best[0]] + losses[place])
        before.append(best[0])
        while best and totals[best[-1]] >= totals[place]:  # among equals, the smaller group
            best.pop()
        best.append(place)
    found = []
    place = len(keys)
    while place:
        found.append(order[before[place] : place])
        place = before[place]
    return found[::-1]


class Summary(NamedTuple):
    """A micro-batch's prefixes, as far as dealing needs them."""

    key: bytes  # the digests of its first document, in sorted order
    blocks: frozenset[int]
    rest: int  # rows after the last whole block of a document

    @classmethod
    def of(cls, tokens: Tokens) -> "Summary":
        documents = tokens.words()
        keys = list(map(key_by_block, documents))
        blocks = frozenset(numpy.frombuffer(b"".join(keys), numpy.uint64).tolist())
        return cls(min(keys, default=b""), blocks, sum(len(x) % BLOCK for x in documents))


def distinct_rows(batches: Iterable[Summary]) -> int:
    batches = list(batches)
    return BLOCK * len(frozenset().union(*(x.blocks for x in batches))) + sum(x.rest for x in batches)


class _RankLoad:
    """One rank's micro-batches."""

    def __init__(self, batches: Sequence[Summary]) -> None:
        self.batches = batches
        self.held = list[int]()
        self.blocks = Counter[int]()
        self.rest = 0

    @property
    def load(self) -> int:
        return BLOCK * len(self.blocks) + self.rest

    def add(self, i: int) -> None:
        self.held.append(i)
        self.blocks.update(self.batches[i].blocks)
        self.rest += self.batches[i].rest

    def remove(self, i: int) -> None:
        self.held.remove(i)
        self.blocks -= Counter(self.batches[i].blocks)
        self.rest -= self.batches[i].rest

    def cost(self, held: list[int], known: Set[int]) -> Array:
        """The rows of each of these micro-batches, outside the `known` blocks."""
        return numpy.array([BLOCK * len(self.batches[i].blocks - known) + self.batches[i].rest for i in held])

    def relief(self) -> Array:
        """The rows that it would lose with each of its own."""
        return self.cost(self.held, {block for block, count in self.blocks.items() if count > 1})


def _swap(hands: list[_RankLoad]) -> bool:
    """One micro-batch of the most loaded rank for another rank's, if that lowers the greater of their loads."""
    *others, heavy = sorted(hands, key=lambda hand: hand.load)
    before = heavy.load
    lost = heavy.relief()
    known = set(heavy.blocks)
    for light in others[:_PARTNERS]:
        first = before - lost[:, None] + heavy.cost(light.held, known)
        second = light.load + light.cost(heavy.held, set(light.blocks))[:, None] - light.relief()
        i, j = divmod(int(numpy.maximum(first, second).argmin()), len(light.held))
        moves = (heavy, light, heavy.held[i]), (light, heavy, light.held[j])
        for giver, taker, batch in moves:
            giver.remove(batch)
            taker.add(batch)
        if max(heavy.load, light.load) < before:
            return True
        for giver, taker, batch in moves:
            taker.remove(batch)
            giver.add(batch)
        lost = heavy.relief()
    return False


def deal(batches: Sequence[Summary], ranks: int) -> list[list[int]]:
    """Deals the micro-batches out, as many to each rank.

    The largest groups go out first, each to the rank with room for it that is furthest from its share of the rows.
    Single swaps then relieve the most loaded rank.
    """
    size = len(batches) // ranks
    keys = [x.key for x in batches]
    hands = [_RankLoad(batches) for _ in range(ranks)]
    found = groups(keys, size, common_length(min(keys), max(keys)))
    costs = [distinct_rows(batches[i] for i in group) for group in found]
    rows = sum(costs)
    count = len(batches)
    for cost, group in sorted(zip(costs, found, strict=True), key=lambda each: -each[0]):
        rows = rows - cost
        count = count - len(group)
        mean = rows / max(count, 1)  # of those that are still to come
        while group:
            hand = min(hands, key=lambda x: (max(len(x.held) + len(group) - size, 0), x.load - mean * len(x.held)))
            room = size - len(hand.held)
            for i in group[:room]:
                hand.add(i)
            group = group[room:]
    for _ in range(_SWAPS * ranks):
        if not _swap(hands):
            break
    return [hand.held for hand in hands]


def depth_first(batches: Sequence[dict[str, Tokens]]) -> list[int]:
    """An order of micro-batches in which those with one prefix follow each other."""

    def first_key(batch: dict[str, Tokens]) -> bytes:
        tokens = next(iter(batch.values()), None)
        return b"" if tokens is None else min(map(key_by_token, tokens.words()), default=b"")

    return sort_by_prefix([*map(first_key, batches)]).order
