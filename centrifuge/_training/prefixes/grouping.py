"""Finds groups of sequences with like prefixes, and deals micro-batches out to ranks by their distinct rows.

It goes by digests of whole blocks of tokens. Two blocks with one digest would cost time, and change no result.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy

from centrifuge._training.packing.copies import LEAST_RUN as BLOCK
from centrifuge._training.prefixes.tokens import Array, Tokens

_FACTORS = numpy.random.default_rng(0).integers(2**63, size=BLOCK, dtype=numpy.uint64) * 2 + 1
_BYTES = 8  # of a digest
_PARTNERS = 4  # the least loaded ranks, with which the most loaded one tries to swap


def digests(words: Array) -> bytes:
    """One for each whole block, of all words up to its end."""
    blocks = words[: len(words) // BLOCK * BLOCK].astype(numpy.uint64).reshape(-1, BLOCK).dot(_FACTORS)
    return ((blocks >> 29) ^ blocks).cumsum().tobytes()


def agreement(a: bytes, b: bytes) -> int:
    """How many blocks two sequences start with in common."""
    length = min(len(a), len(b))
    unlike = int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])
    return (8 * length - unlike.bit_length()) // (8 * _BYTES)


def groups(keys: Sequence[bytes], size: int, common: int) -> list[list[int]]:
    """Of at most `size`, cut from the sorted `keys` so that the fewest shared blocks are lost.

    The first `common` blocks do not count, as any neighbour would share them.
    """
    order = sorted(range(len(keys)), key=keys.__getitem__)
    losses = [0, *(max(agreement(keys[a], keys[b]) - common, 0) for a, b in itertools.pairwise(order)), 0]
    totals, before, best = [0], [0], deque([0])  # of the best cuts up to each place; and the candidates within reach
    for place in range(1, len(keys) + 1):
        if best[0] < place - size:
            best.popleft()
        totals.append(totals[best[0]] + losses[place])
        before.append(best[0])
        while best and totals[best[-1]] >= totals[place]:  # among equals, the smaller group
            best.pop()
        best.append(place)
    found, place = [], len(keys)
    while place:
        found.append(order[before[place] : place])
        place = before[place]
    return found[::-1]


class Summary(NamedTuple):
    """Of a micro-batch."""

    key: bytes  # the digests of its first document, in sorted order
    blocks: frozenset[int]
    rest: int  # rows after the last whole block of a document

    @classmethod
    def of(cls, tokens: Tokens) -> "Summary":
        documents = tokens.words()
        keys = list(map(digests, documents))
        blocks = frozenset(numpy.frombuffer(b"".join(keys), numpy.uint64).tolist())
        return cls(min(keys, default=b""), blocks, sum(len(x) % BLOCK for x in documents))


def distinct_rows(batches: Iterable[Summary]) -> int:
    batches = list(batches)
    return BLOCK * len(frozenset().union(*(x.blocks for x in batches))) + sum(x.rest for x in batches)


def _swap(batches: Sequence[Summary], hands: list[list[int]], loads: list[int]) -> bool:
    """One micro-batch of the most loaded rank for another rank's, if that lowers the greater of their loads."""

    def changes(giver: int, taker: int) -> tuple[Array, Array]:
        """For each of the giver's: the rows that it would lose, and those that the taker would gain."""
        own = [batches[i] for i in hands[giver]]
        repeated = {block for block, n in Counter(itertools.chain(*(x.blocks for x in own))).items() if n > 1}
        theirs = frozenset().union(*(batches[i].blocks for i in hands[taker]))
        lost, gained = ([BLOCK * len(x.blocks - known) + x.rest for x in own] for known in (repeated, theirs))
        return numpy.array(lost), numpy.array(gained)

    *others, heavy = sorted(range(len(hands)), key=loads.__getitem__)
    for light in others[:_PARTNERS]:
        (lost, given), (relieved, taken) = changes(heavy, light), changes(light, heavy)
        after = numpy.maximum(loads[heavy] - lost[:, None] + taken, loads[light] + given[:, None] - relieved)
        i, j = divmod(int(after.argmin()), after.shape[1])
        first, second = list(hands[heavy]), list(hands[light])
        first[i], second[j] = second[j], first[i]
        a, b = (distinct_rows(batches[k] for k in hand) for hand in (first, second))
        if max(a, b) < loads[heavy]:
            hands[heavy], hands[light], loads[heavy], loads[light] = first, second, a, b
            return True
    return False


def deal(batches: Sequence[Summary], ranks: int) -> list[list[int]]:
    """As many for each rank. The largest groups go first, each to the least loaded rank that has room for it."""
    size, keys = len(batches) // ranks, [x.key for x in batches]
    found = groups(keys, size, agreement(min(keys), max(keys)))
    hands, loads = [list[int]() for _ in range(ranks)], [0] * ranks
    for group in sorted(found, key=lambda group: -distinct_rows(batches[i] for i in group)):
        while group:
            rank = min(range(ranks), key=lambda r: (max(len(hands[r]) + len(group) - size, 0), loads[r]))
            room = size - len(hands[rank])
            hands[rank], group = hands[rank] + group[:room], group[room:]
            loads[rank] = distinct_rows(batches[i] for i in hands[rank])
    for _ in range(2 * ranks):
        if not _swap(batches, hands, loads):
            break
    return hands


def depth_first(batches: Sequence[dict[str, Tokens]]) -> list[int]:
    """An order of micro-batches in which those with one prefix follow each other."""

    def key(i: int) -> bytes:
        tokens = next(iter(batches[i].values()), None)
        return b"" if tokens is None else min((x.tobytes() for x in tokens.words()), default=b"")

    return sorted(range(len(batches)), key=key)
