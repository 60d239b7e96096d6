"""Prefixes shared across a whole step: a simulation of 64 ranks, and the sampler's time.

whole_step.py ranks
whole_step.py sampler
"""

import argparse
import random
import statistics
import time

import numpy
import torch
from datasets import Dataset

import centrifuge
from centrifuge.cli._bench import harness

RANKS, MICRO_BATCHES = 64, 8


def _uneven_groups(draw: random.Random) -> list[harness.Summary]:
    """Groups of 1 to 8, with log-normal lengths: prompts around 2,000 tokens, and answers around 300."""
    batches: list[torch.Tensor] = []
    while len(batches) < RANKS * MICRO_BATCHES:
        prompt = torch.randint(2**15, (1, int(2000 * draw.lognormvariate(0, 0.5))))
        answers = (torch.randint(2**15, (1, int(300 * draw.lognormvariate(0, 0.7)))) for _ in range(draw.randint(1, 8)))
        batches += (torch.cat((prompt, answer), 1) for answer in answers)
    return [harness.Summary.of(harness.read_tokens(x)[""]) for x in batches[: RANKS * MICRO_BATCHES]]


def ranks(_: argparse.Namespace) -> None:
    """A step lasts as long as its most loaded rank has distinct rows. The means are over ten steps."""
    found, seconds, places = {}, [], numpy.arange(RANKS * MICRO_BATCHES)
    for seed in range(10):
        torch.manual_seed(seed)
        batches, start = _uneven_groups(random.Random(seed)), time.perf_counter()
        ways = {"dealt by distinct rows": harness.deal(batches, RANKS)}
        seconds.append(time.perf_counter() - start)
        ways["in turn, as accelerate deals them"] = places.reshape(-1, RANKS).T
        ways["in runs, as TRL deals a generation"] = places.reshape(RANKS, -1)
        for name, hands in ways.items():
            loads = [harness.distinct_rows(batches[i] for i in hand) for hand in hands]
            found.setdefault(name, []).append((1 - statistics.mean(loads) / max(loads), max(loads)))
    for name, results in found.items():
        idle, longest = numpy.mean(results, 0)
        print(f"{name}: {idle:.0%} idle; the most loaded rank has {longest:.0f} distinct rows")
    print(f"dealing takes {statistics.median(seconds):.2f} s a step")


def sampler(_: argparse.Namespace) -> None:
    """Conversations of four turns of 64 tokens."""
    for count in (10**4, 10**5, 10**6):
        conversations = numpy.random.default_rng(0).integers(2**15, size=(count // 4, 256), dtype=numpy.int32)
        data = Dataset.from_dict({"input_ids": [x[: 64 * n] for n in range(1, 5) for x in conversations]})
        start = time.perf_counter()
        order = list(centrifuge.PrefixSampler(data, MICRO_BATCHES))
        print(f"{len(order)} samples: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for command in (ranks, sampler):
        commands.add_parser(command.__name__).set_defaults(run=command)
    given = parser.parse_args()
    given.run(given)
