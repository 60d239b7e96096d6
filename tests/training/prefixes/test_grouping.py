"""Groups of like prefixes: the sampler, and dealing micro-batches out to ranks."""

import itertools
import random

import numpy
import pytest
import torch
from models import build, tokens
from trainers import logged, trainer_of, turns

import centrifuge
from centrifuge._training.prefixes import finder, grouping
from centrifuge._training.prefixes import tokens as reading

Dataset = pytest.importorskip("datasets").Dataset
SHUFFLED = {"train_sampling_strategy": "random"}


@pytest.mark.parametrize("form", [list, Dataset.from_list, lambda rows: [x["input_ids"] for x in rows]])
def test_the_sampler_keeps_each_conversation_together(form):
    system, rows = tokens(1, 70, 5)[0].tolist(), list(enumerate(turns(20)))
    random.Random(0).shuffle(rows)
    sampler = centrifuge.PrefixSampler(form([{"input_ids": system + x["input_ids"]} for _, x in rows]), 8)
    orders = []
    for epoch in (0, 0, 1):
        sampler.set_epoch(epoch)
        assert sorted(sampler) == list(range(len(sampler)))
        orders.append([key for key, _ in itertools.groupby(rows[i][0] // 4 for i in sampler)])
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[0]) == list(range(20))


def test_samples_that_share_only_a_system_prompt_are_shuffled_singly():
    ids = tokens(40, 100)
    ids[:, :64] = ids[0, :64].clone()
    assert max(map(len, centrifuge.PrefixSampler(ids, 8)._groups)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_groups_lose_the_fewest_blocks(seed):
    draw = numpy.random.default_rng(seed)
    keys = sorted(finder.key_by_block(draw.integers(2, size=draw.integers(5)).repeat(32)) for _ in range(9))

    def lost(cuts):
        return sum(finder.common_length(keys[i - 1], keys[i]) for i in cuts)

    ways = (cuts for n in range(9) for cuts in itertools.combinations(range(1, 9), n))
    best = min(lost(cuts) for cuts in ways if max(numpy.diff([0, *cuts, 9])) <= 3)
    found = grouping.groups(keys, 3, 0)
    assert [*itertools.chain(*found)] == list(range(9))
    assert max(map(len, found)) <= 3
    assert lost(group[0] for group in found[1:]) == best


def test_what_the_sampler_refuses():
    assert list(centrifuge.PrefixSampler([], 2)) == []
    for error, message, arguments in (
        (TypeError, "Tokenize", (Dataset.from_dict({"text": ["a"]}), 2)),
        (TypeError, "a stream", (Dataset.from_list(turns()).to_iterable_dataset(), 2)),
        (ValueError, "group_size", (turns(), 0)),
    ):
        with pytest.raises(error, match=message):
            centrifuge.PrefixSampler(*arguments)


def test_a_shuffled_run_is_told_of_the_sampler_and_gains_from_it(tmp_path):
    shuffled = trainer_of("Trainer", tmp_path, centrifuge.patch(build()), turns(40), **SHUFFLED)
    with pytest.warns(UserWarning, match=r"about \d\d% fewer tokens.*group_by_prefix=True") as said:
        shuffled.train()
    assert sum("group_by_prefix" in str(x.message) for x in said) == 1
    parts = {"callbacks": [centrifuge.PatchCallback(group_by_prefix=True)]}
    grouped = trainer_of("Trainer", tmp_path, build(), turns(40), parts, **SHUFFLED)
    grouped.train()
    assert logged(shuffled, "rows/cached") == [0, 0]
    assert min(logged(grouped, "rows/cached")) > 0.28


def test_a_grouped_run_resumes_in_its_second_epoch(tmp_path):
    def run(folder, **options):
        parts = {"callbacks": [centrifuge.PatchCallback(group_by_prefix=True)]}
        settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 4} | SHUFFLED
        trainer = trainer_of("Trainer", tmp_path / folder, build(), turns(3), parts, **settings)
        trainer.train(**options)
        return trainer.model.state_dict()

    first = run("first")
    torch.testing.assert_close(run("again", resume_from_checkpoint=tmp_path / "first/checkpoint-4"), first)


@pytest.mark.parametrize("kind", ["Trainer", "GRPO"])
def test_grouping_is_refused_beside_another_sampler(kind, tmp_path):
    parts = {"callbacks": [centrifuge.PatchCallback(group_by_prefix=True)]}
    with pytest.raises(ValueError, match=r"plain shuffling.*(Sequential|Repeat)Sampler"):
        trainer_of(kind, tmp_path, build(), parts=parts).train()


@pytest.mark.parametrize("seed", range(4))
def test_dealing_keeps_groups_together_and_evens_the_ranks(seed):
    draw, batches = random.Random(seed), []
    while len(batches) < 64:
        prompt = tokens(1, draw.randint(100, 400), len(batches))
        for i in range(draw.choice([1, 2, 4, 8])):
            batches.append(torch.cat((prompt, tokens(1, draw.randint(10, 80), 100 + i)), 1))
    summaries = [grouping.Summary.of(reading.read(x)[""]) for x in batches[:64]]
    hands = grouping.deal(summaries, 8)
    assert sorted(itertools.chain(*hands)) == list(range(64))
    assert set(map(len, hands)) == {8}
    loads = [grouping.distinct_rows(summaries[i] for i in hand) for hand in hands]
    assert max(loads) < 0.7 * max(grouping.distinct_rows(summaries[rank::8]) for rank in range(8))
    assert max(loads) < 1.5 * grouping.distinct_rows(summaries) / 8
