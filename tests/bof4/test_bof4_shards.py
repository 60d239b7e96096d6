"""Cutting and joining BOF4 matrices, against the same on their dense forms."""

import random

import pytest
import torch

from centrifuge._bof4 import quantizer, shards, storage
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import dequantize


def matrix(rows, columns, **options):
    return quantizer.quantize(torch.randn(rows, columns) ** 3, Recipe(**options), "cpu", "w")


def dense(packed, columns):
    """After all the checks that a checkpoint gets."""
    rows, header = len(packed.codes), storage.header(packed, columns)
    return dequantize(storage.read({"weight": header, **packed.named()}, "", rows, columns), columns, torch.float32)


@pytest.mark.parametrize("seed", range(20))
def test_shards_keep_every_weight(seed):
    draw = random.Random(seed)
    width, block, scaled = draw.randint(1, 300), draw.choice([32, 64, 128]), bool(seed % 2)
    parts = [
        matrix(
            draw.randint(1, 9), width, block_size=block, outlier_quantile=draw.choice([None, 0.5]), column_scales=scaled
        )
        for _ in range(1 if scaled else 3)
    ]
    assert shards.can_stack(parts)
    whole = shards.stack(parts)
    want = torch.cat([dense(part, width) for part in parts])
    assert torch.equal(dense(whole, width), want)

    chosen = torch.randint(len(want), (draw.randint(1, 20),))
    assert torch.equal(dense(shards.rows(whole, chosen), width), want[chosen])

    start, stop = sorted(draw.sample(range(width + 1), 2))
    shard, lead = shards.columns(whole, start, stop)
    assert lead == start % block
    assert torch.equal(dense(shard, lead + stop - start)[:, lead:], want[:, start:stop])


@pytest.mark.parametrize("options", [{"block_size": 32}, {"variant": "nf4"}, {"column_scales": False}])
def test_other_levels_or_blocks_do_not_stack(options):
    assert not shards.can_stack([matrix(16, 64), matrix(16, 64, **options)])
