"""An exact step against the strongest stock ones, which are padding-free too. docs/benchmarks.md has the batches."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

import centrifuge
from centrifuge.cli._bench import peers
from centrifuge.cli._bench.compact_suite import GROUP, NOTHING, ONE_PROMPT, with_prompts
from centrifuge.cli._shared.cases import SMOLLM2, TINYLLAMA, Candidate, Case, Skip, llama, twin
from centrifuge.cli._shared.machine import now

LIGER, COMPILED = "padding-free flash attention with Liger", "padding-free flash attention with compiled layers"
STOCK_COMPILED = "stock with compiled layers"

# (device, candidate, baseline): the highest ratio.
TARGETS = {("cpu", f"{ONE_PROMPT}, compiled", f"{STOCK_COMPILED}, {ONE_PROMPT}"): 0.42}
TARGETS |= {
    ("cuda", f"{name}, {ours}", f"{peer}, {name}"): target
    for name, target in ((ONE_PROMPT, 0.42), (NOTHING, 1.02))
    for ours, peer in (("compiled", STOCK_COMPILED), ("compiled", LIGER), ("with Liger", LIGER))
}


def _step(
    model: nn.Module, batch: dict[str, Any], around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> dict[str, float]:
    device = batch["input_ids"].device
    with around():
        start = now(device)
        model(**batch, use_cache=False).loss.backward()
        seconds = now(device) - start
    model.zero_grad()
    return {"step": seconds}


def exact(case: Case, skip: Skip) -> Iterator[Candidate]:
    stock = llama(case, SMOLLM2 if case.device.type == "cpu" else TINYLLAMA)
    ids = torch.randint(2, stock.config.vocab_size, (case.batch, case.tokens), device=case.device)
    real, prompt = torch.ones_like(ids, dtype=torch.bool), max(1, case.tokens * 3 // 4)
    grouped = with_prompts(ids, prompt, GROUP)
    batches = {ONE_PROMPT: (grouped, grouped.masked_fill(real.cumsum(1) <= prompt, -100)), NOTHING: (ids, ids)}
    theirs: dict[str, Any] = {COMPILED: (peers.compile_layers(peers.with_flash_attention(twin(stock), case.device)),)}
    ours: dict[str, Any] = {"compiled": (peers.compile_layers(twin(stock)),)}
    compiled = peers.compile_layers(twin(stock))
    if reason := peers.liger_declines(case.device):
        skip(f"Liger: not measured, as {reason}")
    else:
        model = peers.with_flash_attention(twin(stock), case.device)
        theirs[LIGER] = model, peers.apply_liger(model, fused_loss=True)
        ours["with Liger"] = (model := twin(stock)), peers.apply_liger(model, fused_loss=False)
    for name, (inputs, labels) in batches.items():
        flat = peers.padding_free(inputs, labels, real)
        baselines = tuple(
            Candidate(f"{peer}, {name}", functools.partial(_step, model, flat, *around))
            for peer, (model, *around) in theirs.items()
        )
        batch = {"input_ids": inputs, "labels": labels}
        baselines += (Candidate(f"{STOCK_COMPILED}, {name}", functools.partial(_step, compiled, batch)),)
        yield from baselines
        for drop in case.drops:
            yield Candidate(name, functools.partial(_step, centrifuge.patch(twin(stock), drop), batch), drop, baselines)
        for way, (model, *around) in ours.items():
            yield Candidate(
                f"{name}, {way}", functools.partial(_step, centrifuge.patch(model), batch, *around), 0.0, baselines
            )
