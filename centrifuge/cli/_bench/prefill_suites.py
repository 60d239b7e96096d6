"""What `centrifuge bench` measures of sparse prefill, and its targets. docs/benchmarks.md describes each suite."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import StaticCache

import centrifuge
from centrifuge._hf.cache import cache_argument
from centrifuge._quoka.options import CHUNK, FEW_QUERIES, HEADS_SHARE, LEAST_DECODED, RULES
from centrifuge._runtime import native
from centrifuge.cli._bench.bof4_suites import timer
from centrifuge.cli._shared.cases import SMOLLM2, Candidate, Case, Skip, llama, tokens, twin
from centrifuge.cli._shared.machine import now

HEADS = 32, 8, 128  # of queries, of keys, and their size
_GPU_BASELINES = {"cuDNN SDPA": SDPBackend.CUDNN_ATTENTION, "flash SDPA": SDPBackend.FLASH_ATTENTION}

_ALL_RULES = "heads", *RULES
# (device, suite, tokens): the least speed-up under each of _ALL_RULES. "all" does over half of dense's work.
_SPEED_UPS = {
    ("cpu", "prefill", 32768): (8, 1, 6, 8),
    ("cpu", "first-token", 32768): (3.3, 1, 3.3, 3.6),
    ("cuda", "prefill", 32768): (4, 1, 4, 5),
    ("cuda", "prefill", 131072): (9, 1, 9, 12),
}
_DECODING = {("cpu", "decode", 32768): 4, ("cpu", "next-token", 32768): 2, ("cuda", "decode", 131072): 4}
_NEW = 16
_NEVER_SLOWER = 0.95


def target(suite: str, case: Case, rule: str, _: str) -> float | None:
    """The highest ratio of our time to the baseline's."""
    if speed_ups := _SPEED_UPS.get((case.device.type, suite, case.tokens)):
        return 1 / speed_ups[_ALL_RULES.index(rule)]
    if speed_up := _DECODING.get((case.device.type, suite, case.tokens)):
        return 1 / speed_up
    return 1 / _NEVER_SLOWER if suite == "prefill" and case.tokens >= 128 else None


def _timed(metric: str, case: Case, call: Callable[[], object], backend: SDPBackend | None = None) -> dict[str, float]:
    calls = max(1, 2048 // case.tokens)  # a short one is too quick for the clock
    with torch.no_grad(), nullcontext() if backend is None else sdpa_kernel(backend):
        start = now(case.device)
        for _ in range(calls):
            call()
        return {metric: (now(case.device) - start) / calls}


def _baselines(metric: str, case: Case, call: Callable[[], object], skip: Skip) -> Iterator[Candidate]:
    """The dense baselines: on a GPU each of SDPA's fast kernels, so that a target must hold against the fastest."""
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
    each = [CHUNK if head % round(1 / HEADS_SHARE) == 0 else FEW_QUERIES for head in range(HEADS[0])]
    work = {"dense operations": 2.0 * case.tokens * q.numel()}  # of causal attention on all keys, which it stands for
    for rule in _ALL_RULES:
        options: Any = {"rule": rule} if rule in RULES else {"rule": "pooled", "queries": each}
        sparse = functools.partial(centrifuge.ops.quoka_attention, q, k, v, case.budget, **options)
        yield Candidate(rule, functools.partial(_timed, "attention", case, sparse), None, baselines, work)


def first_token(case: Case, skip: Skip) -> Iterator[Candidate]:
    stock = llama(case, SMOLLM2).eval()
    stock.config.max_position_embeddings += 1
    ids = tokens(case, stock)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "pad_token_id": 0}
    yield from (baselines := tuple(_baselines("first token", case, lambda: stock.generate(**options), skip)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Centrifuge found no head that copies")  # the weights are random
        heads = centrifuge.find_heads(stock)
    for rule in _ALL_RULES:
        model = centrifuge.patch_prefill(twin(stock), case.budget, rule=rule, heads=None if rule in RULES else heads)
        sparse = functools.partial(model.generate, **options)
        yield Candidate(rule, functools.partial(_timed, "first token", case, sparse), None, baselines)


def decode(case: Case, _: Skip) -> Iterator[Candidate]:
    """One layer's attention for one new token, with its selection. Caches take turns, so that each is cold."""
    q = torch.randn(case.batch, HEADS[0], 1, HEADS[2], dtype=case.dtype, device=case.device)
    k = torch.randn(case.batch, HEADS[1], case.tokens, HEADS[2], dtype=case.dtype, device=case.device)
    caches = [
        (k.clone(), k.roll(1, 2), centrifuge.ops.QuokaIndex()) for _ in range(min(8, math.ceil(2**28 / k.nbytes)))
    ]
    folded, budget = q.view(case.batch, HEADS[1], -1, HEADS[2]), max(case.budget, LEAST_DECODED)
    ways: dict[str, Callable[[Any], object]] = {
        "SDPA": lambda x: F.scaled_dot_product_attention(q, x[0], x[1], enable_gqa=True),
        "SDPA, a group as rows": lambda x: F.scaled_dot_product_attention(folded, x[0], x[1]),
        "two products": lambda x: (folded @ x[0].mT * HEADS[2] ** -0.5).softmax(-1) @ x[1],
    }
    if case.device.type == "cpu":
        ways["our kernel, all keys"] = lambda x: centrifuge.ops.quoka_attention(q, x[0], x[1], backend="cpu")
    ways["QuoKA"] = lambda x: centrifuge.ops.quoka_decode_attention(q, x[0], x[1], x[2], budget)
    for cache in caches:
        ways["QuoKA"](cache)
    baselines = [timer(name, caches, call, case, metric="attention") for name, call in list(ways.items())[:-1]]
    yield from baselines
    read = {"bytes": 3 / 16 * k.numel() * 2 + 2 * k[:, :, :budget].nbytes}  # the index, and the chosen keys and values
    yield timer("QuoKA", caches, ways["QuoKA"], case, *baselines, metric="attention", work=read)


def next_token(case: Case, _: Skip) -> Iterator[Candidate]:
    """A new token after a prompt of `tokens`, whose keys and values are random, in a static cache."""
    stock = llama(case, SMOLLM2).eval()
    config, ids = stock.config, tokens(case, stock)[:, :1]
    config.max_position_embeddings += _NEW
    k = torch.randn(case.batch, config.num_key_value_heads, case.tokens, config.head_dim).to(case.device, case.dtype)

    @torch.no_grad()
    def run(model: Any) -> dict[str, float]:
        cache = StaticCache(config=config, max_cache_len=case.tokens + _NEW)
        for layer in range(config.num_hidden_layers):
            cache.update(k, k, layer)
        cached, start = cache_argument(model, cache), now(case.device)  # the first token builds the index
        for _ in range(_NEW):
            model(ids, **cached)
        return {"token": (now(case.device) - start) / _NEW}

    yield (baseline := Candidate("stock SDPA", functools.partial(run, stock)))
    ours = centrifuge.patch_prefill(twin(stock), decode_budget=max(case.budget, LEAST_DECODED))
    yield Candidate("QuoKA", functools.partial(run, ours), None, (baseline,))
