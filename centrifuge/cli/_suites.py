"""What `centrifuge bench` measures, and its targets. Every shape is TinyLlama's."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import centrifuge
from centrifuge.cli._measure import Peak, now, peak_memory, timed_step

HIDDEN, MLP, HEADS, KV_HEADS, LAYERS, VOCAB = 2048, 5632, 32, 4, 22, 32000

# (device, suite, metric, drop): the highest ratio to stock, for bf16 at 4,096 tokens and the default size.
TARGETS = {
    ("cpu", "train", "backward", 0.5): 0.50,
    ("cpu", "train", "step", 0.5): 0.67,
    ("cpu", "train", "peak memory", 0.5): 1.0,
    ("cpu", "train", "step", 0.0): 1.03,
    ("cpu", "attention", "backward", 0.5): 0.50,
    ("cuda", "train", "backward", 0.5): 0.55,
    ("cuda", "train", "step", 0.5): 0.70,
    ("cuda", "train", "peak memory", 0.5): 1.0,
    ("cuda", "train", "step", 0.0): 1.03,
}

# Runs once and returns its metrics. The key is `drop`, or None for the stock baseline.
Candidates = dict[float | None, Callable[[], dict[str, float]]]


@dataclass(frozen=True)
class Case:
    device: torch.device
    dtype: torch.dtype
    batch: int
    tokens: int
    layers: int
    drops: tuple[float, ...]


def train(case: Case) -> Candidates:
    """Forward and backward of the whole model, with token selection and without an optimizer."""
    config = LlamaConfig(
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        num_hidden_layers=case.layers,
        vocab_size=64 * round(VOCAB * case.layers / LAYERS / 64),
        max_position_embeddings=case.tokens,
    )
    with case.device:
        stock = AutoModelForCausalLM.from_config(config, dtype=case.dtype, attn_implementation="sdpa").train()
    patched = centrifuge.patch(copy.deepcopy(stock, {id(p): p for p in stock.parameters()}))  # shares the weights
    ids = torch.randint(config.vocab_size, (case.batch, case.tokens), device=case.device)
    weights = sum(p.nbytes for p in stock.parameters())
    measured: set[float | None] = set()

    def run(drop: float | None) -> dict[str, float]:
        model: nn.Module = stock if drop is None else centrifuge.patch(patched, drop)
        # Counting memory on a CPU needs the profiler, so only the first round does it.
        count = case.device.type != "cpu" or drop not in measured
        measured.add(drop)
        with peak_memory(case.device) if count else nullcontext(Peak()) as peak:
            forward, backward = timed_step(model, ids)
        model.zero_grad()
        return {"backward": backward, "step": forward + backward} | (
            {"peak memory": weights + peak.bytes} if count else {}
        )

    return {drop: functools.partial(run, drop) for drop in (None, *case.drops)}


def attention(case: Case) -> Candidates:
    """The backward of one attention op, with its gathers and scatters."""

    def tensor(heads: int) -> torch.Tensor:
        shape = case.batch, case.tokens, heads, HIDDEN // HEADS
        return torch.randn(shape, dtype=case.dtype, device=case.device).transpose(1, 2).requires_grad_()

    q, k, v, dout = tensor(HEADS), tensor(KV_HEADS), tensor(KV_HEADS), tensor(HEADS).detach()
    rank = torch.rand(case.batch, case.tokens, device=case.device).argsort()
    outputs: dict[float | None, torch.Tensor] = {
        None: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    }
    outputs |= {drop: centrifuge.ops.filtered_attention(q, k, v, rank >= drop * case.tokens) for drop in case.drops}

    def run(drop: float | None) -> dict[str, float]:
        start = now(case.device)
        torch.autograd.grad(outputs[drop], (q, k, v), dout, retain_graph=True)
        return {"backward": now(case.device) - start}

    return {drop: functools.partial(run, drop) for drop in outputs}
