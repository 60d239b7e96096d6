"""What `centrifuge bench` measures of a hybrid's step: eight answers to one prompt, one to a micro-batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import centrifuge
from centrifuge._training.layers import states
from centrifuge.cli._bench.compact_suite import ABOVE, GROUP, with_prompts
from centrifuge.cli._bench.peers import with_checkpointing
from centrifuge.cli._shared.cases import Candidate, Case, Skip, llama, twin
from centrifuge.cli._shared.machine import now, peak_memory

QWEN3_5 = {  # of 0.8B weights
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "num_hidden_layers": 24,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
OURS = "one prompt, 1 x 8"
STOCK = "stock"
WITH_CACHE = "a stock micro-batch, the cache and its gradient"
# (candidate, baseline, metric): the highest ratio.
TARGETS = {(OURS, STOCK, "step"): 0.40, (OURS, WITH_CACHE, ABOVE): 1.0}

Batch = dict[str, Tensor]


def _train(model: Any, batches: list[Batch], shares: bool = False) -> None:
    for batch in centrifuge.whole_step(batches, model) if shares else batches:
        model(**batch, use_cache=False).loss.backward()


def _timing(step: Callable[[], None], device: torch.device) -> Callable[[], dict[str, float]]:
    def run() -> dict[str, float]:
        start = now(device)
        step()
        return {"step": now(device) - start}

    return run


def _peak(step: Callable[[], None], device: torch.device, more: int = 0) -> Callable[[], dict[str, float]]:
    """It is the same in each round, and taken once."""

    @functools.cache
    def run() -> dict[str, float]:
        with peak_memory(device) as peak:
            step()
        return {ABOVE: peak.bytes + more}

    return run


@torch.no_grad()
def _bytes_held(model: Any, prompt: Tensor) -> int:
    """Of the prompt's cache and hidden states, and of their gradients in fp32."""
    hidden, cache = twin(model).eval().base_model(prompt, use_cache=True)[:2]
    return sum(x.nbytes + 4 * x.numel() for x in (hidden, *states.tensors(cache).values()))


def hybrid(case: Case, skip: Skip) -> Iterator[Candidate]:
    """A seventh of each row is its answer."""
    if case.layers < 2:
        skip("hybrid: not measured, as a hybrid has two kinds of layer; pass --layers 2 or more")
        return
    stock = with_checkpointing(llama(case, QWEN3_5 | {"full_attention_interval": min(4, case.layers)}))
    for p in stock.parameters():
        p.grad = torch.zeros_like(p)
    prompt = case.tokens * 6 // 7
    ids = with_prompts(torch.randint(stock.config.vocab_size, (GROUP, case.tokens), device=case.device), prompt, GROUP)
    labels = ids.masked_fill(torch.arange(case.tokens, device=case.device) < prompt, -100)
    batches = [{"input_ids": x, "labels": y} for x, y in zip(ids.split(1), labels.split(1), strict=True)]
    ours = functools.partial(_train, centrifuge.patch(twin(stock)), batches, shares=True)
    ours()  # the first step probes

    skip("TRL's tree kernels for hybrids: not measured, as only its asynchronous GRPO trainer runs them")
    yield (baseline := Candidate(STOCK, _timing(lambda: _train(stock, batches), case.device)))
    yield Candidate(OURS, _timing(ours, case.device), 0.0, (baseline,))
    held = _bytes_held(stock, ids[:1, :prompt])
    yield (limit := Candidate(WITH_CACHE, _peak(lambda: _train(stock, batches[:1]), case.device, held)))
    yield Candidate(OURS, _peak(ours, case.device), 0.0, (limit,))
