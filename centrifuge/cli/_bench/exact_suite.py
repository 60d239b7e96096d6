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

PLAIN = "padding-free flash attention"
LIGER = f"{PLAIN} with Liger"
COMPILED = f"{PLAIN} with compiled layers"
STOCK_COMPILED = "stock with compiled layers"

# (device, suite, candidate, baseline): the highest ratio.
TARGETS = {("cpu", "compiled", f"{ONE_PROMPT}, compiled", f"{STOCK_COMPILED}, {ONE_PROMPT}"): 0.42}
TARGETS |= {
    ("cuda", suite, f"{name}, {ours}", f"{peer}, {name}"): target
    for name, target in ((ONE_PROMPT, 0.42), (NOTHING, 1.02))
    for suite, ours, peer in (
        ("exact", "with Liger", LIGER),
        ("compiled", "with Liger", LIGER),
        ("compiled", "compiled", LIGER),
        ("compiled", "compiled", STOCK_COMPILED),
    )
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


def _flash(stock: nn.Module, device: torch.device) -> Any:
    return peers.with_flash_attention(twin(stock), device)


def _candidates(case: Case, skip: Skip, compiles: bool) -> Iterator[Candidate]:
    stock = llama(case, SMOLLM2 if case.device.type == "cpu" else TINYLLAMA)
    ids = torch.randint(2, stock.config.vocab_size, (case.batch, case.tokens), device=case.device)
    real = torch.ones_like(ids, dtype=torch.bool)
    prompt = max(1, case.tokens * 3 // 4)
    grouped = with_prompts(ids, prompt, GROUP)
    batches = {ONE_PROMPT: (grouped, grouped.masked_fill(real.cumsum(1) <= prompt, -100)), NOTHING: (ids, ids)}

    # Each is a model, and any context in which to run it.
    padding_free: dict[str, Any] = {}
    padded: dict[str, Any] = {}
    ours: dict[str, Any] = {}
    if compiles:
        padding_free[COMPILED] = (peers.compile_layers(_flash(stock, case.device)),)
        padded[STOCK_COMPILED] = (peers.compile_layers(twin(stock)),)
        ours["compiled"] = (peers.compile_layers(twin(stock)),)
    else:
        padding_free[PLAIN] = (_flash(stock, case.device),)
    if reason := peers.liger_declines(case.device):
        skip(f"Liger: not measured, as {reason}")
    else:
        model = _flash(stock, case.device)
        padding_free[LIGER] = model, peers.apply_liger(model, fused_loss=True)
        model = twin(stock)
        ours["with Liger"] = model, peers.apply_liger(model, fused_loss=False)

    for name, (inputs, labels) in batches.items():
        batch = {"input_ids": inputs, "labels": labels}
        baselines = tuple(
            Candidate(f"{peer}, {name}", functools.partial(_step, model, given, *around))
            for theirs, given in ((padding_free, peers.padding_free(inputs, labels, real)), (padded, batch))
            for peer, (model, *around) in theirs.items()
        )
        yield from baselines
        for drop in case.drops:
            yield Candidate(name, functools.partial(_step, centrifuge.patch(twin(stock), drop), batch), drop, baselines)
        for way, (model, *around) in ours.items():
            run = functools.partial(_step, centrifuge.patch(model), batch, *around)
            yield Candidate(f"{name}, {way}", run, 0.0, baselines)


def exact(case: Case, skip: Skip) -> Iterator[Candidate]:
    return _candidates(case, skip, compiles=False)


def compiled(case: Case, skip: Skip) -> Iterator[Candidate]:
    """It is a suite of its own, as `torch.compile` takes minutes for it."""
    return _candidates(case, skip, compiles=True)
