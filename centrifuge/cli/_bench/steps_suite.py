"""Whole optimizer steps with one sequence to a micro-batch and checkpointing, as trainers run them.

They need no library but transformers.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

import centrifuge
from centrifuge.cli._bench import peers
from centrifuge.cli._bench.compact_suite import GROUP, with_prompts
from centrifuge.cli._shared.cases import SMOLLM2, TINYLLAMA, Candidate, Case, Skip, llama, twin
from centrifuge.cli._shared.machine import now

Batch = dict[str, Tensor]


def _labelled(ids: Tensor, answer: int) -> Batch:
    """One sequence, with labels on its last tokens."""
    labels = ids.clone()
    labels[:-answer] = -100
    return {"input_ids": ids[None], "labels": labels[None]}


def _jobs(ids: Tensor) -> dict[str, list[Batch]]:
    length = ids.shape[1]
    answer = max(1, length // 7)
    turn = max(2, length // GROUP)
    return {
        "answers to one prompt": [_labelled(x, answer) for x in with_prompts(ids, length - answer, GROUP)],
        "turns of one chat": [_labelled(ids[0, : turn * (i + 1)], turn // 2) for i in range(GROUP)],
        "nothing to share": [_labelled(x, answer) for x in ids],
    }


def _step(
    model: Any, batches: list[Batch], shares: bool, around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> dict[str, float]:
    device = batches[0]["input_ids"].device
    with around():
        start = now(device)
        for batch in centrifuge.whole_step(batches, model) if shares else batches:
            model(**batch, use_cache=False).loss.backward()
        seconds = now(device) - start
    model.zero_grad()
    return {"step": seconds}


def steps(case: Case, skip: Skip) -> Iterator[Candidate]:
    """A single sequence has no padding, so stock's SDPA is flash attention."""
    stock = peers.with_checkpointing(llama(case, SMOLLM2 if case.device.type == "cpu" else TINYLLAMA))
    theirs: dict[str, tuple[Any, ...]] = {"stock": (stock,)}
    ours: dict[str, tuple[Any, ...]] = {"": (twin(stock),)}
    if reason := peers.liger_declines(case.device):
        skip(f"Liger: not measured, as {reason}")
    else:
        for candidates, name, fused_loss in ((theirs, "Liger", True), (ours, ", with Liger", False)):
            model = twin(stock)
            candidates[name] = model, peers.apply_liger(model, fused_loss)
    ids = torch.randint(2, stock.config.vocab_size, (GROUP, case.tokens), device=case.device)
    for job, batches in _jobs(ids).items():
        baselines = tuple(
            Candidate(f"{name}, {job}", functools.partial(_step, model, batches, False, *around))
            for name, (model, *around) in theirs.items()
        )
        yield from baselines
        for way, (model, *around) in ours.items():
            run = functools.partial(_step, centrifuge.patch(model), batches, True, *around)
            yield Candidate(job + way, run, 0.0, baselines)
