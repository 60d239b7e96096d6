"""What `centrifuge bench` measures of exact savings, and its targets. docs/benchmarks.md describes the batches."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import centrifuge
from centrifuge._training.packing import copies
from centrifuge.cli._bench import trainer_cases
from centrifuge.cli._shared.cases import SMOLLM2, TINYLLAMA, Candidate, Case, Skip, llama, twin
from centrifuge.cli._shared.machine import now, peak_memory

ABOVE, FINDING = trainer_cases.ABOVE, "finding the copies"
_PEERS = {"padding-free": None, "packing": 2}  # documents in a sequence
GROUP = 8
ONE_PROMPT, NOTHING, _SCALED = "one prompt", "nothing to save", "our step, scaled to as many tokens"
_MANY = 256, 16  # the sequences in which copies are found, and how many times as long they are
_ANSWERS, _AS_MANY = "160 answers of 8 tokens", "our step on one sequence of as many distinct rows"
_RATIOS = {"half padding": 0.58, ONE_PROMPT: 0.42, "half idle": 0.34}

# (candidate, baseline, metric): the highest ratio.
TARGETS = {(name, f"stock, {name}", metric): x for name, x in _RATIOS.items() for metric in ("step", ABOVE)}
TARGETS |= {(name, f"stock, {name}", metric): x for (name, metric), x in trainer_cases.TARGETS.items()}
TARGETS |= {
    (NOTHING, f"stock, {NOTHING}", "step"): 1.05,
    (FINDING, _SCALED, "step"): 0.01,
    (_ANSWERS, _AS_MANY, ABOVE): 3.0,
}

Loss = Callable[[nn.Module], Tensor]


def _step(model: nn.Module, loss: Loss, device: torch.device) -> Callable[[], dict[str, float]]:
    """The gradients exist beforehand, as under accumulation. The profiler would slow a timed step."""
    peaks: list[int] = []

    def run() -> dict[str, float]:
        start = now(device)
        loss(model).backward()
        metrics = {"step": now(device) - start}
        if not peaks:
            with peak_memory(device) as peak:
                loss(model).backward()
            peaks.append(peak.bytes)
            metrics[ABOVE] = peak.bytes
        return metrics

    return run


def _with_labels(ids: Tensor, labels: Tensor, **inputs: Tensor) -> Loss:
    return lambda model: model(input_ids=ids, labels=labels, use_cache=False, **inputs).loss


def _packed(ids: Tensor, real: Tensor, size: int | None) -> Loss:
    """The layout of TRL's collators, with the longest document beside the shortest."""
    order = torch.arange(len(ids), device=ids.device)
    bins = torch.stack((order, order.flip(0)), 1)[: len(ids) // 2].reshape(-1, size or len(ids))
    flat, places = (pad_sequence([x[i][real[i]] for i in bins], batch_first=True) for x in (ids, real.cumsum(1) - 1))
    return _with_labels(flat, flat.masked_fill(places == 0, -100), position_ids=places)


def _by_advantage(ids: Tensor, prompt: int, advantages: Tensor) -> Loss:
    def loss(model: nn.Module) -> Tensor:
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=ids.shape[1] - prompt + 1).logits[:, :-1]
        losses = F.cross_entropy(logits.flatten(0, 1).float(), ids[:, prompt:].flatten(), reduction="none")
        return (losses.view(len(ids), -1).mean(1) * advantages).mean()

    return loss


def with_prompts(ids: Tensor, prompt: int, size: int) -> Tensor:
    return torch.cat((ids[::size, :prompt].repeat_interleave(size, 0), ids[:, prompt:]), 1)


def _finding(stock: Any, case: Case, step: Callable[[], dict[str, float]], tokens: int) -> Iterator[Candidate]:
    """Against the time that a step would take for as many tokens."""
    shape = max(1, _MANY[0] * case.tokens // 512), _MANY[1] * case.tokens
    ids = torch.randint(stock.config.vocab_size, (-(-shape[0] // GROUP) * GROUP, shape[1]), device=case.device)
    ids = with_prompts(ids, shape[1] * 3 // 4, GROUP)

    @torch.no_grad()
    def find() -> dict[str, float]:
        real, hidden = torch.ones_like(ids, dtype=torch.bool), stock.get_input_embeddings()(ids)
        starts, start = real.cumsum(1) == 1, now(case.device)
        copies.find(copies.Documents(real, starts, real), [ids], {"hidden": hidden})
        return {"step": now(case.device) - start}

    scaled = Candidate(_SCALED, lambda: {"step": step()["step"] * ids.numel() / tokens})
    yield from (scaled, Candidate(FINDING, find, case.drops[0], (scaled,)))


def _many_answers(stock: Any, case: Case) -> Iterator[Candidate]:
    count = max(2, 160 * case.tokens // 512)
    ids = torch.randint(2, stock.config.vocab_size, (count, case.tokens + 8), device=case.device)
    batches = (
        torch.cat((ids[0, : case.tokens], ids[:, case.tokens :].flatten()))[None],
        with_prompts(ids, case.tokens, count),
    )
    losses = (_with_labels(x, x.index_fill(1, torch.arange(case.tokens, device=x.device), -100)) for x in batches)
    one, many = (_step(centrifuge.patch(twin(stock)), loss, case.device) for loss in losses)
    yield from (baseline := Candidate(_AS_MANY, one), Candidate(_ANSWERS, many, 0.0, (baseline,)))


def compact(case: Case, skip: Skip) -> Iterator[Candidate]:
    stock = llama(case, SMOLLM2 if case.device.type == "cpu" else TINYLLAMA)
    for p in stock.parameters():
        p.grad = torch.zeros_like(p)
    count, length, device = case.batch, case.tokens, case.device
    ids, position = (
        torch.randint(2, stock.config.vocab_size, (count, length), device=device),
        torch.arange(length, device=device),
    )
    real = position < torch.linspace(length, 0, count, device=device).clamp(min=2)[:, None]
    prompt = max(1, length * 3 // 4)
    grouped, turns = with_prompts(ids, prompt, GROUP), torch.arange(count, device=device) % 2
    losses = {
        "half padding": _with_labels(ids, ids.masked_fill(~real, -100), attention_mask=real),
        ONE_PROMPT: _with_labels(grouped, grouped.masked_fill(position < prompt, -100)),
        "half idle": _by_advantage(grouped, prompt, turns),
        NOTHING: _with_labels(ids, ids),
    }
    peers = [Candidate(name, _step(stock, _packed(ids, real, size), device)) for name, size in _PEERS.items()]
    yield from peers
    for name, loss in losses.items():
        yield (baseline := Candidate(f"stock, {name}", _step(stock, loss, device)))
        for drop in case.drops:
            step = _step(centrifuge.patch(twin(stock), drop), loss, device)
            yield Candidate(name, step, drop, (baseline, *peers) if name == "half padding" else (baseline,))
    yield from _many_answers(stock, case)
    yield from _finding(stock, case, _step(centrifuge.patch(twin(stock), 0), losses[ONE_PROMPT], device), ids.numel())
    if not all(map(importlib.util.find_spec, ("trl", "datasets"))):
        skip("TRL's trainers: not measured, as trl is not installed")
        return
    yield from trainer_cases.trainers(stock, ids, case.drops)
