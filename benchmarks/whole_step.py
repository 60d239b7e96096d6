"""Prefixes shared across a whole step: a real GRPO job, a simulation of 64 ranks, and the sampler's time.

whole_step.py grpo gsm8k-train.jsonl [--steps 3]
whole_step.py ranks
whole_step.py sampler
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback

import centrifuge
from centrifuge._training.prefixes import grouping, tokens

MODEL, EXAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 4
RANKS, MICRO_BATCHES = 64, 8


class Meter(TrainerCallback):
    """Gives the rewards, and times each step's sampling and all of it."""

    def __init__(self) -> None:
        self.completions, self.rewards, self.sampling, self.steps = [], [], [], []

    def reward(self, completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        """1 for the right number, and a little for the examples' format."""
        texts = [x[0]["content"] for x in completions]
        numbers = [re.findall(r"-?\d[\d,]*", text)[-1:] for text in texts]
        rewards = [(n == [a]) + 0.2 * ("####" in text) for n, a, text in zip(numbers, answer, texts, strict=True)]
        self.completions += texts
        self.rewards += rewards
        self.sampling.append(time.perf_counter() - self.start)
        return rewards

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(time.perf_counter() - self.start)
        self.start = time.perf_counter()


def train(data: Dataset, steps: int, patched: bool) -> Meter:
    from trl import GRPOConfig, GRPOTrainer

    model, meter = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), Meter()
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": MICRO_BATCHES, "num_generations": 8}
    options |= {"max_completion_length": 128, "max_steps": steps, "bf16": False, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(folder, use_cpu=not torch.cuda.is_available(), disable_tqdm=True, **options)
        trainer = GRPOTrainer(centrifuge.patch(model) if patched else model, meter.reward, arguments, data)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(meter)
        trainer.train()
    return meter


def grpo(options: argparse.Namespace) -> None:
    problems = [json.loads(line) for line in options.data.read_bytes().splitlines()[:100]]
    roles = {"user": "question", "assistant": "answer"}
    worked = [{"role": role, "content": x[key]} for x in problems[:EXAMPLES] for role, key in roles.items()]
    rows = [
        {"prompt": [*worked, {"role": "user", "content": x["question"]}], "answer": x["answer"].split("#### ")[-1]}
        for x in problems[EXAMPLES:]
    ]
    stock, ours = (train(Dataset.from_list(rows), options.steps, patched) for patched in (False, True))
    for name, meter in (("stock", stock), ("patched", ours)):
        times = ", ".join(f"{a:.1f} s ({b:.1f} s sampling)" for a, b in zip(meter.steps, meter.sampling, strict=True))
        print(f"{name}: steps of {times}; mean reward {statistics.mean(meter.rewards):.4f}")
    alike = sum(a == b for a, b in zip(stock.completions, ours.completions, strict=True))
    print(f"time over stock's: {sum(ours.steps) / sum(stock.steps):.2f}")
    print(
        f"{alike} of {len(stock.completions)} completions are stock's; equal rewards: {ours.rewards == stock.rewards}"
    )


def _uneven_groups(draw: random.Random) -> list[grouping.Summary]:
    """Groups of 1 to 8, with log-normal lengths: prompts around 2,000 tokens, and answers around 300."""
    batches: list[torch.Tensor] = []
    while len(batches) < RANKS * MICRO_BATCHES:
        prompt = torch.randint(2**15, (1, int(2000 * draw.lognormvariate(0, 0.5))))
        answers = (torch.randint(2**15, (1, int(300 * draw.lognormvariate(0, 0.7)))) for _ in range(draw.randint(1, 8)))
        batches += (torch.cat((prompt, answer), 1) for answer in answers)
    return [grouping.Summary.of(tokens.read(x)[""]) for x in batches[: RANKS * MICRO_BATCHES]]


def ranks(_: argparse.Namespace) -> None:
    """A step lasts as long as its most loaded rank has distinct rows. The means are over ten steps."""
    found, seconds, largest, places = {}, [], [], numpy.arange(RANKS * MICRO_BATCHES)
    for seed in range(10):
        torch.manual_seed(seed)
        batches, start = _uneven_groups(random.Random(seed)), time.perf_counter()
        ways = {"dealt by distinct rows": grouping.deal(batches, RANKS)}
        seconds.append(time.perf_counter() - start)
        ways["in turn, as accelerate deals them"] = places.reshape(-1, RANKS).T
        ways["in runs, as TRL deals a generation"] = places.reshape(RANKS, -1)
        groups = grouping.groups([x.key for x in batches], MICRO_BATCHES, 0)
        largest.append(max(grouping.distinct_rows(batches[i] for i in group) for group in groups))
        for name, hands in ways.items():
            loads = [grouping.distinct_rows(batches[i] for i in hand) for hand in hands]
            found.setdefault(name, []).append((1 - statistics.mean(loads) / max(loads), max(loads)))
    for name, results in found.items():
        idle, longest = numpy.mean(results, 0)
        print(f"{name}: {idle:.0%} idle; the most loaded rank has {longest:.0f} distinct rows")
    print(f"the largest group has {statistics.mean(largest):.0f} distinct rows")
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
    for command in (ranks, sampler, grpo):
        (last := commands.add_parser(command.__name__)).set_defaults(run=command)
    last.add_argument("data", type=Path)
    last.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    given.run(given)
