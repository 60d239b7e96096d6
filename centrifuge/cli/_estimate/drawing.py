"""Draws the records that stand for a file. It reads the file twice, and holds only what it draws."""

import bisect
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from centrifuge._training.prefixes.finder import common_length
from centrifuge.cli._shared import layouts

Record = tuple[str, Any]  # its place in the file, and what it holds

_MOST_RECORDS = 4096  # for each order
_MOST_CHARACTERS = 2**23  # likewise
_LEAST_STEPS = 16
_PARTS = 32  # of the sorted file, that are read
_LEAST_PART = 128  # records
_STARTS = "input_ids", *layouts.CHATS, "prompt", "question", "text", "instruction", "chosen", "input", "content"


class Drawn(NamedTuple):
    records: int  # in the file
    at_random: list[Record]
    in_order: list[Record]  # whole steps, as the file has them
    by_prefix: list[Record]  # runs of those that would follow each other if the file were sorted


def _records(path: Path, fields: list[str] | None) -> Iterator[Record]:
    return iter(layouts.records(path, fields, others=({"chosen", "rejected"}, {"prompt"})))


def _start_of(record: Any) -> str:
    """Sorting by this brings the records with one prefix together, with no tokenizer."""
    if isinstance(record, dict):
        record = next((record[name] for name in _STARTS if record.get(name)), record)
    return str(record)


def _at_random(records: Iterator[Record], step: int) -> tuple[int, list[Record]]:
    """The count, and a sample in which each record is as likely as any other."""
    sample = list(itertools.islice(records, 64))
    size = sum(len(str(record)) for _, record in sample) // max(len(sample), 1)
    most = max(min(_MOST_RECORDS, _MOST_CHARACTERS // max(size, 1)), _LEAST_STEPS * step, len(sample))
    sample += itertools.islice(records, most - len(sample))
    count = len(sample)
    draw = random.Random(0).random
    for record in records:
        count += 1
        place = int(draw() * count)
        if place < most:
            sample[place] = record
    return count, sample


def _ranges(sample: list[Record], count: int) -> list[str]:
    """Where some ranges of the sorted file begin and end. Together they hold about as many records as the sample."""
    starts = sorted(_start_of(record) for _, record in sample)
    gaps = max(len(sample) ** 2 // count, 1)  # between neighbours in the sample
    parts = max(min(_PARTS, gaps, len(sample) // _LEAST_PART), 1)
    places = [(2 * part + 1) * (len(starts) - gaps // parts) // (2 * parts) for part in range(parts)]
    return sorted(starts[place + end] for place in places for end in (0, gaps // parts))


def _with_whole_groups(part: list[Record]) -> list[Record]:
    """A range may begin or end amid a conversation. It is cut back to where neighbours have least in common."""
    part = sorted(part, key=lambda record: _start_of(record[1]))
    starts = [_start_of(record).encode(errors="replace") for _, record in part]
    common = [common_length(a, b) for a, b in itertools.pairwise(starts)]
    reach = len(common) // 4
    if not reach:
        return part
    first = min(range(reach), key=common.__getitem__)
    last = min(range(len(common) - reach, len(common)), key=common.__getitem__)
    return part[first + 1 : last + 1]


def draw(path: Path, fields: list[str] | None, step: int) -> Drawn:
    """`step` is the number of records in an optimizer step."""
    count, sample = _at_random(_records(path, fields), step)
    if count == len(sample):
        return Drawn(count, sample, sample, sample)
    steps = count // step
    wanted = min(len(sample) // step, steps)
    chosen = set(random.Random(1).sample(range(steps), wanted))
    bounds = _ranges(sample, count)
    in_order = []
    parts: dict[int, list[Record]] = defaultdict(list)
    room = 4 * len(sample)
    for number, record in enumerate(_records(path, fields)):
        if number // step in chosen:
            in_order.append(record)
        place = bisect.bisect_right(bounds, _start_of(record[1]))
        if place % 2 and room:
            parts[place].append(record)
            room -= 1
    by_prefix = [record for part in parts.values() for record in _with_whole_groups(part)]
    return Drawn(count, sample, in_order, by_prefix or sample)
