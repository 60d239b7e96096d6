"""Finds the prefixes that sequences share, on the host. Plans, orders, ranks and the sampler all go by it.

A key is a sequence of 8-byte items: one for each token, or one for each block of tokens where that is enough.
(`packing/copies.py` does another job. It compares a layer's real inputs, on their device.)
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from centrifuge._training.packing.copies import LEAST_RUN as BLOCK
from centrifuge._training.prefixes.tokens import Array

_ITEM_BYTES = 8
_FACTORS = numpy.random.default_rng(0).integers(2**63, size=BLOCK, dtype=numpy.uint64) * 2 + 1


def key_by_token(words: Array) -> bytes:
    return words.astype(numpy.int64, copy=False).tobytes()


def key_by_block(words: Array) -> bytes:
    """A digest for each whole block, of all words up to its end. A collision costs time, and changes no result."""
    blocks = words[: len(words) // BLOCK * BLOCK].astype(numpy.uint64).reshape(-1, BLOCK).dot(_FACTORS)
    return ((blocks >> 29) ^ blocks).cumsum().tobytes()


def common_length(a: bytes, b: bytes) -> int:
    """How many items two keys start with in common."""
    length = min(len(a), len(b))
    unlike = int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])
    return (8 * length - unlike.bit_length()) // (8 * _ITEM_BYTES)


class Sorted(NamedTuple):
    """A depth-first walk through the tree of the keys' prefixes."""

    order: list[int]  # of the keys
    common: list[int]  # the length that each in that order shares with the next


def sort_by_prefix(keys: Sequence[bytes]) -> Sorted:
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return Sorted(order, [common_length(keys[a], keys[b]) for a, b in itertools.pairwise(order)])


def distinct_length(keys: Sequence[bytes]) -> int:
    """The items in the tree of the keys' prefixes."""
    return sum(map(len, keys)) // _ITEM_BYTES - sum(sort_by_prefix(keys).common)


def packed_length(keys: Sequence[bytes]) -> int:
    """The rows that one pass computes for these keys by token. A short common start is not shared."""
    common = sort_by_prefix(keys).common
    return sum(map(len, keys)) // _ITEM_BYTES - sum(length for length in common if length >= BLOCK)
