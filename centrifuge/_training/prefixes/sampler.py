"""`PrefixSampler`, and an estimate of what it would save."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset, Sampler

from centrifuge._runtime.private import loaded
from centrifuge._training.prefixes.finder import BLOCK, common_length, distinct_length, key_by_block
from centrifuge._training.prefixes.grouping import groups
from centrifuge._training.prefixes.tokens import Array

_COLUMNS = "input_ids", "prompt_ids"
_PAIRS = 1001  # drawn to see what any two samples share
_SLICES, _MOST_SAMPLES, _MOST_TOKENS = 16, 2**14, 2**24  # that an estimate reads


def _arrow_column(data: Any) -> str | None:
    """The column that holds the tokens, in a `datasets.Dataset` with no transform."""
    is_stored = isinstance(data, loaded("datasets", "Dataset")) and data.format["type"] != "custom"
    return next((name for name in _COLUMNS if name in data.column_names), None) if is_stored else None


def _from_arrow(column: Any) -> Iterator[Array]:
    for chunk in column.chunks:
        tokens = chunk.flatten().to_numpy()
        ends = chunk.value_lengths().fill_null(0).to_numpy().cumsum().tolist()
        yield from (tokens[start:stop] for start, stop in itertools.pairwise((0, *ends)))


def _tokens(sample: Any) -> Array:
    found = next((sample[name] for name in _COLUMNS if name in sample), None) if isinstance(sample, Mapping) else sample
    if (tokens := numpy.asarray(found)).ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
        raise TypeError(
            "To group samples by prefix, each must be a list of token ids, or have them as input_ids or prompt_ids. "
            "Tokenize the data set first."
        )
    return tokens


def _sequences(data: Any) -> Iterable[Array]:
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        raise TypeError("To group samples by prefix, the data set must have a length and an index; a stream has not.")
    if (name := _arrow_column(data)) is None:
        return (_tokens(data[i]) for i in range(len(data)))  # type: ignore[index]
    tables = data.select_columns(name).with_format("arrow").iter(1024)  # type: ignore[attr-defined]
    return itertools.chain.from_iterable(_from_arrow(table[name]) for table in tables)


def _grouped(keys: Sequence[bytes], size: int) -> list[list[int]]:
    pairs = numpy.random.default_rng(0).integers(len(keys), size=(_PAIRS, 2)).tolist() if keys else []
    shared = sorted(common_length(keys[a], keys[b]) for a, b in pairs if a != b)
    return groups(keys, size, shared[len(shared) // 2] if shared else 0)


class PrefixSampler(Sampler[int]):
    """Shuffles groups of samples with like prefixes, such as the turns of one conversation, and keeps each together.

    Samples that share no more than any two do, as under one system prompt, are shuffled singly.

    Args:
        data: a data set with `input_ids` or `prompt_ids`, or a list of lists of token ids. It is read once.
        group_size: the most samples in a group. Give it those that one rank trains on in an optimizer step.
        seed: with the epoch of `set_epoch`, it decides the order.
    """

    def __init__(self, data: Any, group_size: int, seed: int = 0) -> None:
        if type(group_size) is not int or group_size < 1:
            raise ValueError(f"group_size must be a whole number from 1 up; got {group_size!r}")
        self._groups = _grouped(list(map(key_by_block, _sequences(data))), group_size)
        self.seed = seed
        self.epoch = 0
        self._count = len(data)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(len(self._groups), generator=torch.Generator().manual_seed(self.seed + self.epoch))
        return itertools.chain.from_iterable(self._groups[i] for i in order.tolist())


def saving(data: Any, size: int) -> float:
    """The share of a shuffled run's rows that the sampler would save, judged by some slices of a stored data set."""
    if (name := _arrow_column(data)) is None or len(data) <= size:
        return 0
    column = data.select_columns(name).with_format("arrow")
    stride = -(-len(data) // _SLICES)
    keys = []
    rest = 0
    for start in range(0, len(data), stride):
        room = _MOST_TOKENS // _SLICES
        stop = start + min(stride, _MOST_SAMPLES // _SLICES)
        parts = (_from_arrow(column[i : min(i + 64, stop)][name]) for i in range(start, stop, 64))
        for tokens in itertools.chain.from_iterable(parts):
            keys.append(key_by_block(tokens))
            rest = rest + len(tokens) % BLOCK
            room = room - len(tokens)
            if room < 0:
                break

    def distinct_rows(order: list[int]) -> int:
        steps = ([keys[i] for i in order[start : start + size]] for start in range(0, len(order), size))
        return rest + BLOCK * sum(map(distinct_length, steps))

    generator = numpy.random.default_rng(0)
    found = _grouped(keys, size)
    grouped = [i for group in generator.permutation(len(found)) for i in found[group]]
    return 1 - distinct_rows(grouped) / max(distinct_rows(generator.permutation(len(keys)).tolist()), 1)
