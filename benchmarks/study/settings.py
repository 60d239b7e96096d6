"""The settings of race.py. Each trains by a method, and gives a curve of its quality or the seconds of its steps.

"stock" and its peers have the gradient of "exact", so they share its curves and are only timed.
"""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import json
import math
import random
import runpy
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import centrifuge

MODEL = "HuggingFaceTB/SmolLM2-135M"
DROPS = {"exact": 0, "filtered": 0.5}
Curve = list[list[float]]  # pairs of steps done and the quality then


def steps_to(curve: Curve, goal: float, sign: int) -> float:
    """The first crossing, between two checks by a straight line."""
    for (before, high), (after, low) in itertools.pairwise([curve[0], *curve]):
        if sign * low <= sign * goal:
            return after if after == before else before + (after - before) * (high - goal) / (high - low)
    return math.inf


class Supervised:
    """AdamW at a constant rate after a warm-up, with clipping at 1."""

    quality, sign = "held-out loss", 1
    steps: int
    rate: float  # where the search starts
    warm_up: int
    checks: range
    target: float
    timed: tuple[str, ...]

    def __init__(self, data: Path) -> None:
        self.data = data

    def model(self, method: str) -> nn.Module:
        raise NotImplementedError

    def batches(self, method: str, seed: int) -> Iterator[dict[str, Tensor]]:
        raise NotImplementedError

    def held_out_loss(self, model: nn.Module) -> float:
        raise NotImplementedError

    def training(self, method: str, rate: float, seed: int) -> Iterator[tuple[nn.Module, float]]:
        """The model after each step, and the step's seconds."""
        torch.manual_seed(seed)
        model = self.model(method)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / self.warm_up, 1))
        for batch in self.batches(method, seed):
            start = time.perf_counter()
            model.train()(**batch, use_cache=False).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            yield model, time.perf_counter() - start

    def curve(self, method: str, rate: float, seed: int, steps: int) -> Curve:
        run = enumerate(itertools.islice(self.training(method, rate, seed), steps), 1)
        return [[done, self.held_out_loss(model.eval())] for done, (model, _) in run if done in self.checks]

    def seconds(self) -> dict[str, list[float]]:
        runs, found = (
            {name: self.training(name, self.rate, 0) for name in self.timed},
            {name: [] for name in self.timed},
        )
        for done in range(6):
            for name in self.timed[:: (-1) ** done]:
                found[name].append(next(runs[name])[1])
        return {name: x[1:] for name, x in found.items()}


class Completions(Supervised):
    """LoRA on GSM8K with a loss on the answers alone, in batches of eight from TRL's collator."""

    steps, rate, warm_up, checks, target = 16, 1e-3, 2, range(8, 99, 4), 0.6
    timed = "stock", "padding_free", "exact", "filtered"

    def examples(self, split: str, count: int) -> list[dict[str, list[int]]]:
        tokenizer, found = AutoTokenizer.from_pretrained(MODEL), []
        for record in map(json.loads, (self.data / f"gsm8k-{split}.jsonl").read_bytes().splitlines()[:count]):
            prompt = tokenizer.encode(f"Question: {record['question']}\nAnswer:")
            answer = [*tokenizer.encode(f" {record['answer']}"), tokenizer.eos_token_id]
            found.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        return found

    def model(self, method: str) -> nn.Module:
        from peft import LoraConfig, get_peft_model

        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        return centrifuge.patch(model, DROPS[method]) if method in DROPS else model

    def batches(self, method: str, seed: int) -> Iterator[dict[str, Tensor]]:
        from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

        collate = DataCollatorForLanguageModeling(0, padding_free=method == "padding_free")
        examples = random.Random(seed).sample(self.examples("train", 2000), 2000)
        return (collate(examples[i : i + 8]) for i in range(0, 2000, 8))

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module) -> float:
        losses = []
        for example in self.examples("test", 24):
            ids, count = torch.tensor([example["input_ids"]]), sum(x >= 0 for x in example["labels"])
            logits = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0]
            losses += nn.functional.cross_entropy(logits, ids[0, -count:], reduction="none").tolist()
        return statistics.mean(losses)


class Noise(Supervised):
    """A small model from random weights, on WikiText-2 whose every other passage is noise. The reference has the same
    shape, and has learnt from another part of the clean text."""

    steps, rate, warm_up, checks, target = 100, 1e-3, 10, range(20, 999, 10), 0.5
    timed = "stock", "exact", "filtered", "filtered, with scoring"
    TOKENS, BATCH, VOCABULARY = 256, 8, 2048

    def noise(self) -> list[str]:
        """Markup, a log and boilerplate, as they lie on a Debian machine with this package's dependencies."""
        files = sorted(x.locate() for package in importlib.metadata.distributions() for x in package.files or ())
        markup, licences = ([x for x in files if x.match(pattern)] for pattern in ("*.svg", "*.dist-info/*/LICENSE*"))
        kinds = markup, [Path("/var/log/dpkg.log")], licences
        return [
            "\n".join(x.read_text(errors="replace")[: 300_000 // min(len(kind), 50)] for x in kind if x.is_file())[
                :300_000
            ]
            for kind in kinds
        ]

    @functools.cached_property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """The corpus, the reference's text, and the held-out text."""
        from tokenizers import ByteLevelBPETokenizer

        texts, tokenizer = [(self.data / "wikitext2-valid.txt").read_text(), *self.noise()], ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(texts, self.VOCABULARY, show_progress=False)
        clean, *noise = (tokenizer.encode(text).ids for text in texts)
        rows = torch.tensor(clean[: len(clean) // self.TOKENS * self.TOKENS]).view(-1, self.TOKENS)
        rows, rng, mixed = (
            rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))],
            random.Random(0),
            [],
        )
        held_out, own, rest = rows[:32], rows[32:544], rows[544:]
        streams = itertools.cycle([itertools.cycle(kind) for kind in noise])
        for passage in own.view(-1, self.TOKENS // 2).tolist():
            junk = list(itertools.islice(next(streams), len(passage)))
            cut = rng.choice((0, len(junk), rng.randrange(len(junk))))
            mixed.append(junk[:cut] + passage + junk[cut:])
        return torch.tensor(mixed), rest, held_out

    def model(self, method: str) -> nn.Module:
        shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=self.VOCABULARY, **shape))
        if method.startswith("filtered"):
            return centrifuge.patch(model, 0.5, "excess_loss", self.reference if "scoring" in method else None)
        return centrifuge.patch(model, 0) if method == "exact" else model

    @functools.cached_property
    def reference(self) -> nn.Module:
        with torch.random.fork_rng([]):
            return next(itertools.islice(self.training("reference", self.rate, 99), 2 * self.steps, None))[0].eval()

    @functools.cached_property
    def reference_losses(self) -> Tensor:
        pieces = self.parts[0].split(self.BATCH)
        with torch.no_grad():
            losses = [F.cross_entropy(self.reference(x).logits.mT, x.roll(-1, 1), reduction="none") for x in pieces]
        return torch.cat(losses)

    def batches(self, method: str, seed: int) -> Iterator[dict[str, Tensor]]:
        rows, generator = self.parts[method == "reference"], torch.Generator().manual_seed(seed)
        while True:
            for chosen in torch.randperm(len(rows), generator=generator).split(self.BATCH):
                scores = {"reference_loss": self.reference_losses[chosen]} if method == "filtered" else {}
                yield {"input_ids": rows[chosen], "labels": rows[chosen], **scores}

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module) -> float:
        return float(model(self.parts[2], labels=self.parts[2], use_cache=False).loss)


class GRPO:
    """examples/grpo.py. The quality is the mean reward of the last five steps, and the seconds are the updates'."""

    quality, sign, steps, rate, target, quantile = "reward", -1, 30, 3e-4, 0.5, 1.0

    def __init__(self, _: Path) -> None:
        self.train = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo.py"))["train"]

    def curve(self, method: str, rate: float, seed: int, steps: int) -> Curve:
        rewards = self.train(DROPS[method], steps, rate, seed, self.quantile).rewards
        return [[done, statistics.mean(rewards[done - 5 : done])] for done in range(5, steps + 1)]

    def seconds(self) -> dict[str, list[float]]:
        found: dict[str, list[float]] = {name: [] for name in ("stock", *DROPS)}
        for turn in range(2):
            for name in list(found)[:: (-1) ** turn]:
                found[name] += self.train(DROPS.get(name), 5, self.rate, turn, self.quantile).seconds[1:]
        return found


class MaskedGRPO(GRPO):
    steps, quantile = 45, 0.5  # with a fifth of the tokens, this model stays at chance for long


SETTINGS: dict[str, Any] = {"completions": Completions, "noise": Noise, "GRPO": GRPO, "GRPO, entropy mask": MaskedGRPO}
