"""The study's recipe, and the methods that it compares."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import centrifuge
from centrifuge.cli._bench import harness

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH, TOKENS, RATE, WARM_UP = 4, 256, 2e-4, 5
SET_ASIDE = 64  # sequences held out; as many again train the reference model


@functools.cache
def packed(path: Path) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(tokenizer.eos_token.join(harness.documents(path)), verbose=False)["input_ids"]
    return torch.tensor(ids[: len(ids) // TOKENS * TOKENS]).view(-1, TOKENS)


def shuffled(sequences: Tensor, seed: int) -> Tensor:
    return sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))]


def split(paths: Sequence[Path]) -> tuple[Tensor, Tensor, Tensor]:
    """Text to train on, for the reference, and to hold out: from the second file, or else the first one's end."""
    train = packed(paths[0])
    train, test = (train, packed(paths[1])) if len(paths) > 1 else (train[: -2 * SET_ASIDE], train[-2 * SET_ASIDE :])
    return train[:-SET_ASIDE], train[-SET_ASIDE:], shuffled(test, 0)[:SET_ASIDE]


def token_losses(model: nn.Module, ids: Tensor) -> Tensor:
    targets = F.pad(ids[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(ids)


class Run:
    """`method` is "dense", "masked", or a rule of `centrifuge.patch`."""

    def __init__(self, method: str, steps: int, autocast: bool) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()
        self.method, self.autocast = method, autocast
        if method not in ("dense", "masked"):
            centrifuge.patch(self.model, 0.5, method)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda done: min((done + 1) / WARM_UP, (steps - done) / max(steps - WARM_UP, 1))
        )

    def step(self, ids: Tensor, **extra: Any) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            if self.method == "masked":  # the higher half of the losses, with a dense backward
                losses = token_losses(self.model, ids)
                loss = losses[losses > losses[:, :-1].median()].mean()
            else:
                loss = self.model(ids, labels=ids, **extra).loss
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()

    @torch.no_grad()
    def held_out_loss(self, sequences: Tensor) -> float:
        self.model.eval()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            return statistics.mean(float(self.model(ids, labels=ids).loss) for ids in sequences.split(BATCH))


@functools.lru_cache(1)
def reference(paths: tuple[Path, ...], autocast: bool) -> nn.Module:
    """As in Rho-1, the same model after dense training on a little other text of the same kind."""
    batches = split(paths)[1].split(BATCH)
    run = Run("dense", len(batches), autocast)
    for ids in batches:
        run.step(ids)
    return run.model.eval().requires_grad_(False)


def train(paths: tuple[Path, ...], method: str, steps: int, seed: int, held_out: int, autocast: bool) -> float:
    text, _, test = split(paths)
    teacher = reference(paths, autocast) if method == "excess_loss" else None
    run = Run(method, steps, autocast)
    torch.manual_seed(seed)
    for ids in shuffled(text, seed)[: steps * BATCH].view(steps, BATCH, TOKENS):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            extra = {} if teacher is None else {"reference_loss": token_losses(teacher, ids)}
        run.step(ids, **extra)
    return run.held_out_loss(test[:held_out])
