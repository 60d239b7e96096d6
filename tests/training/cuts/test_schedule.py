"""Where a micro-batch is cut, on tokens alone."""

import random

import numpy
import pytest

from centrifuge._training.cuts import sequences
from centrifuge._training.cuts.costs import Costs
from centrifuge._training.cuts.schedule import schedule
from centrifuge._training.prefixes.finder import key_by_token

IMAGE = 9


def scheduled(rows, call):
    ids = numpy.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    starts = numpy.broadcast_to(numpy.arange(ids.shape[1]) == 0, ids.shape)
    found = sequences.find(starts, ids > 0, ids > 0, ids == IMAGE, with_left_padding=True)
    return schedule(found, [key_by_token(numpy.array(row)) for row in rows], [], 0, Costs(call, 0))


def shapes(rows, call):
    return [(len(x.rows), x.width) for x in scheduled(rows, call).segments]


@pytest.mark.parametrize("seed", range(20))
def test_each_token_is_computed_once_after_its_own_past(seed):
    draw = random.Random(seed)
    for _ in range(20):
        rows = [[1] * 40]
        for _ in range(draw.randint(1, 10)):
            stem = draw.choice(rows)
            rows.append(stem[: len(stem) - draw.randint(0, 3)] + draw.choices([1, 2, 3], k=draw.randint(0, 4)))
        read = [[] for _ in rows]
        for segment in scheduled(rows, draw.choice([0, 1, 20])).segments:
            assert segment.width >= 2
            for numbers in segment.rows:
                for number in numbers:
                    assert len(read[number]) == segment.start
                    read[number] += rows[numbers[0]][segment.start : segment.stop]
        assert read == rows


def test_a_cut_is_made_only_where_it_saves_more_than_a_call():
    rows = [[1] * 50 + [2 + i // 2] * 10 + [4 + i] * 5 for i in range(4)]
    assert shapes(rows, 5) == [(1, 50), (2, 10), (4, 5)]
    assert shapes(rows, 60) == [(1, 50), (4, 15)]
    assert shapes(rows, 200) == [(4, 65)]


def test_no_cut_comes_before_the_last_image():
    rows = [[1] * 50 + [2 + i, IMAGE, IMAGE] + [1] * 10 for i in range(4)]
    assert shapes(rows, 1) == [(4, 63)]
