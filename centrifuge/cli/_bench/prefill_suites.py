"""What `centrifuge bench` measures of sparse prefill, and its targets. docs/benchmarks.md describes each suite."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import centrifuge
from centrifuge._quoka.options import RULES
from centrifuge._runtime import native
from centrifuge.cli._bench.cases import SMOLLM2, Candidate, Case, Skip, llama, tokens, twin
from centrifuge.cli._shared.machine import now

HEADS = 32, 8, 128  # of queries, of keys, and their size
_GPU_BASELINES = {"cuDNN SDPA": SDPBackend.CUDNN_ATTENTION, "flash SDPA": SDPBackend.FLASH_ATTENTION}

# (device, suite, tokens): the least speed-up under each of RULES.
_SPEED_UPS = {
    ("cpu", "prefill", 32768): (6, 8),
    ("cpu", "first-token", 32768): (3.3, 3.6),
    ("cuda", "prefill", 32768): (4, 5),
    ("cuda", "prefill", 131072): (9, 12),
}
_NEVER_SLOWER = 0.95


def target(suite: str, case: Case, rule: str, _: str) -> float | None:
    """The highest ratio of our time to the baseline's."""
    if speed_ups := _SPEED_UPS.get((case.device.type, suite, case.tokens)):
        return 1 / speed_ups[RULES.index(rule)]
    return 1 / _NEVER_SLOWER if suite == "prefill" and case.tokens >= 128 else None


def _timed(metric: str, case: Case, call: Callable[[], object], backend: SDPBackend | None = None) -> dict[str, float]:
    calls = max(1, 2048 // case.tokens)  # a short one is too quick for the clock
    with torch.no_grad(), nullcontext() if backend is None else sdpa_kernel(backend):
        start = now(case.device)
        for _ in range(calls):
            call()
        return {metric: (now(case.device) - start) / calls}


def _baselines(metric: str, case: Case, call: Callable[[], object], skip: Skip) -> Iterator[Candidate]:
    """On a GPU each of SDPA's fast kernels, so that a target must hold against the fastest."""
    if case.device.type == "cpu":
        native.load()  # a short warm-up would not build it
        yield Candidate("stock SDPA", functools.partial(_timed, metric, case, call))
        return
    wide = {"efficient SDPA": SDPBackend.EFFICIENT_ATTENTION}
    for name, backend in (wide if case.dtype == torch.float32 else _GPU_BASELINES).items():
        run = functools.partial(_timed, metric, case, call, backend)
        try:
            with warnings.catch_warnings(action="ignore"):
                run()
        except RuntimeError as error:
            skip(f"{name} at {case.tokens} tokens: not measured, as it failed ({str(error).splitlines()[0]})")
        else:
            yield Candidate(name, run)


def attention(case: Case, skip: Skip) -> Iterator[Candidate]:
    """One attention op, with its selection."""
    q, k, v = (
        torch.randn(case.batch, HEADS[i], case.tokens, HEADS[2], dtype=case.dtype, device=case.device)
        for i in (0, 1, 1)
    )
    dense = functools.partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    yield from (baselines := tuple(_baselines("attention", case, dense, skip)))
    for rule in RULES:
        sparse = functools.partial(centrifuge.ops.quoka_attention, q, k, v, case.budget, rule=rule)
        yield Candidate(rule, functools.partial(_timed, "attention", case, sparse), None, baselines)


def first_token(case: Case, skip: Skip) -> Iterator[Candidate]:
    stock = llama(case, SMOLLM2).eval()
    stock.config.max_position_embeddings += 1
    ids = tokens(case, stock)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "pad_token_id": 0}
    yield from (baselines := tuple(_baselines("first token", case, lambda: stock.generate(**options), skip)))
    for rule in RULES:
        sparse = functools.partial(centrifuge.patch_prefill(twin(stock), case.budget, rule=rule).generate, **options)
        yield Candidate(rule, functools.partial(_timed, "first token", case, sparse), None, baselines)
