"""What `centrifuge bench` measures of training, its targets, and the list of all suites. See docs/benchmarks.md."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

import centrifuge
from centrifuge._training.options import TRIAL_DROP
from centrifuge.cli._bench import (
    bof4_suites,
    compact_suite,
    exact_suite,
    host_suite,
    hybrid_suite,
    prefill_suites,
    steps_suite,
    tree_suite,
)
from centrifuge.cli._bench.peers import apply_liger, liger_declines
from centrifuge.cli._defaults import BENCH_BATCH, BENCH_LAYERS, BENCH_ROUNDS, TRAINING_TOKENS
from centrifuge.cli._shared.cases import (
    FILTERED,
    SMOLLM2,
    SMOLLM2_360M,
    STOCK,
    TINYLLAMA,
    Candidate,
    Case,
    Skip,
    llama,
    tokens,
    twin,
)
from centrifuge.cli._shared.machine import Peak, now, peak_memory, timed_step

AHEAD, WITH_LIGER = "filtered, mask ahead", "filtered, Liger's layers"
COMPILED, LIGER = "torch.compile", "Liger"
CHECKPOINTED = "stock checkpointing"
CHECKED, UNCHECKED, TO_THE_END = "check_recomputation", "unchecked", "unchecked, with the last op recomputed"
SAVED, ABOVE = "saved activations", compact_suite.ABOVE

# (device, suite, candidate, baseline, metric, drop): the highest ratio, at the default size.
TARGETS: dict[tuple[Any, ...], float] = {
    **{
        (device, "compact", *key, 0.0): value
        for device in ("cpu", "cuda")
        for key, value in compact_suite.TARGETS.items()
    },
    **{("cpu", "hybrid", *key, 0.0): value for key, value in hybrid_suite.TARGETS.items()},
    **{(*key, "step", 0.0): value for key, value in exact_suite.TARGETS.items()},
    ("cpu", "tree", tree_suite.TREE, STOCK, "step", 0.0): 0.06,
    ("cpu", "train", FILTERED, STOCK, "backward", 0.5): 0.50,
    ("cpu", "train", FILTERED, STOCK, "step", 0.5): 0.67,
    ("cpu", "attention", FILTERED, STOCK, "backward", 0.5): 0.50,
    ("cpu", "checkpointing", FILTERED, CHECKPOINTED, "step", 0.5): 0.65,
    ("cpu", "peers", FILTERED, COMPILED, "step", 0.5): 0.72,
    ("cuda", "train", FILTERED, STOCK, "backward", 0.5): 0.55,
    ("cuda", "train", FILTERED, STOCK, "step", 0.5): 0.70,
    **{
        ("cuda", "peers", ours, peer, "step", 0.5): 0.72
        for ours in (FILTERED, WITH_LIGER)
        for peer in (COMPILED, LIGER)
    },
    **{
        (device, *key): target
        for device in ("cpu", "cuda")
        for key, target in {
            ("train", FILTERED, STOCK, "peak memory", 0.5): 1.0,
            ("train", FILTERED, STOCK, "step", 0.0): 1.03,
            ("checkpointing", FILTERED, CHECKPOINTED, SAVED, 0.5): 1.3,
            ("recomputation", CHECKED, TO_THE_END, "step", 0.0): 1.03,
            ("memory", FILTERED, STOCK, ABOVE, 0.5): 0.4,
            ("memory", AHEAD, FILTERED, ABOVE, 0.5): 0.65,
            ("host", FILTERED, STOCK, "step", 0.5): 2.0,
            ("host", host_suite.EXACT, host_suite.SHARED, "step", 0.0): 1.3,
            ("host", FILTERED, STOCK, host_suite.LAUNCHES, 0.5): 1.0,
            ("host", host_suite.BOF4, host_suite.DENSE, host_suite.CALL, 0): 2.0,
        }.items()
    },
}
ONE_SEQUENCE_TARGETS = {("cuda", "train", FILTERED, STOCK, "step", 0.5): 0.85}  # the same, with --batch 1


def _saved_by_layers(model: Any, ids: Tensor) -> dict[str, float]:
    """The bytes that a forward pass has saved for the backward when it reaches the final norm, without weights."""
    sizes: dict[int, int] = {}
    weights, totals = {p.untyped_storage().data_ptr() for p in model.parameters()}, []

    def note(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    def total(*_: object) -> None:
        totals.append(sum(size for pointer, size in sizes.items() if pointer not in weights))

    with model.model.norm.register_forward_pre_hook(total), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(input_ids=ids, labels=ids, use_cache=False)
    return {SAVED: totals[0]}


@dataclass
class _Step:
    """Forward and backward of a whole model, with token selection and without an optimizer."""

    model: nn.Module
    ids: Tensor
    count: Callable[[Any, Tensor], dict[str, float]] | None = None  # further metrics, which are taken once
    around: Callable[[], AbstractContextManager[Any]] = nullcontext
    first: bool = True

    def __call__(self) -> dict[str, float]:
        count = self.first or self.ids.is_cuda  # counting memory on a CPU needs the profiler
        with self.around(), peak_memory(self.ids.device) if count else nullcontext(Peak()) as peak:
            forward, backward = timed_step(self.model, self.ids)
        self.model.zero_grad()
        metrics = {"backward": backward, "step": forward + backward}
        if count:
            metrics["peak memory"] = peak.bytes + sum(p.nbytes for p in self.model.parameters())
        if self.first and self.count:
            metrics |= self.count(self.model, self.ids)
        self.first = False
        return metrics


def _against(name: str, stock: nn.Module, case: Case, count: Any = None) -> Iterator[Candidate]:
    ids = tokens(case, stock)
    yield (baseline := Candidate(name, _Step(stock, ids, count)))
    for drop in case.drops:
        yield Candidate(FILTERED, _Step(centrifuge.patch(twin(stock), drop), ids, count), drop, (baseline,))


def _train(case: Case, _: Skip) -> Iterator[Candidate]:
    return _against(STOCK, llama(case), case)


def _checkpointed(case: Case) -> Any:
    stock = llama(case)
    enable = getattr(stock, "activation_checkpointing_enable", None) or stock.gradient_checkpointing_enable  # in 5.17
    enable({"use_reentrant": False})
    return stock


def _checkpointing(case: Case, _: Skip) -> Iterator[Candidate]:
    return _against(CHECKPOINTED, _checkpointed(case), case, _saved_by_layers)


def _recomputation(case: Case, _: Skip) -> Iterator[Candidate]:
    """A checkpoint stops before a layer's last op, unless it is told not to. The check needs that op."""
    stock = _checkpointed(case)
    ids, whole = tokens(case, stock), functools.partial(set_checkpoint_early_stop, False)
    usual = Candidate(UNCHECKED, _Step(centrifuge.patch(twin(stock)), ids))
    to_the_end = Candidate(TO_THE_END, _Step(centrifuge.patch(twin(stock)), ids, around=whole))
    checked = _Step(centrifuge.patch(twin(stock), check_recomputation=True), ids)
    yield from (usual, to_the_end, Candidate(CHECKED, checked, 0.0, (usual, to_the_end)))


def _with_liger(model: nn.Module, ids: Tensor, fused_loss: bool) -> _Step:
    return _Step(model, ids, around=apply_liger(model, fused_loss))


def _peers(case: Case, skip: Skip) -> Iterator[Candidate]:
    stock = llama(case)
    ids, reason = tokens(case, stock), liger_declines(case.device)
    compiled: Any = torch.compile(twin(stock), dynamic=False)
    peers: tuple[Candidate, ...] = (Candidate(COMPILED, _Step(compiled, ids)),)
    if reason:
        skip(f"Liger: not measured, as {reason}")
    else:
        peers += (Candidate(LIGER, _with_liger(twin(stock), ids, fused_loss=True)),)
    yield from peers
    for drop in case.drops:
        yield Candidate(FILTERED, _Step(centrifuge.patch(twin(stock), drop), ids), drop, peers)
        if not reason:
            step = _with_liger(twin(stock), ids, fused_loss=False)
            centrifuge.patch(step.model, drop)
            yield Candidate(WITH_LIGER, step, drop, peers)


def _memory(case: Case, _: Skip) -> Iterator[Candidate]:
    """The gradients exist before the step, as they do under accumulation, so the peak is what lies above them."""
    stock = llama(case, SMOLLM2)
    ids = tokens(case, stock)
    for p in stock.parameters():
        p.grad = torch.zeros_like(p)

    def run(model: nn.Module) -> dict[str, float]:
        with peak_memory(case.device) as peak:
            timed_step(model, ids)
        return {ABOVE: peak.bytes}

    yield (baseline := Candidate(STOCK, functools.partial(run, stock)))
    for drop in case.drops:
        late, ahead = (functools.partial(run, centrifuge.patch(twin(stock), drop, s)) for s in ("sample", "random"))
        yield (filtered := Candidate(FILTERED, late, drop, (baseline,)))
        yield Candidate(AHEAD, ahead, drop, (baseline, filtered))


def _attention(case: Case, _: Skip) -> Iterator[Candidate]:
    """The backward of one attention op, with its gathers and scatters."""
    heads, kv_heads = TINYLLAMA["num_attention_heads"], TINYLLAMA["num_key_value_heads"]

    def tensor(count: int) -> Tensor:
        shape = case.batch, case.tokens, count, TINYLLAMA["hidden_size"] // heads
        return torch.randn(shape, dtype=case.dtype, device=case.device).transpose(1, 2).requires_grad_()

    q, k, v, dout = tensor(heads), tensor(kv_heads), tensor(kv_heads), tensor(heads).detach()
    rank = torch.rand(case.batch, case.tokens, device=case.device).argsort()

    def run(out: Tensor) -> dict[str, float]:
        start = now(case.device)
        torch.autograd.grad(out, (q, k, v), dout, retain_graph=True)
        return {"backward": now(case.device) - start}

    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    yield (baseline := Candidate(STOCK, functools.partial(run, out)))
    for drop in case.drops:
        out = centrifuge.ops.filtered_attention(q, k, v, keep := rank >= drop * case.tokens)
        # A kept query has three products with each key that it sees, and two more with a kept one.
        pairs = (keep * (3 * torch.arange(1, case.tokens + 1, device=case.device) + 2 * keep.cumsum(1))).sum()
        work = {"operations": 2.0 * int(pairs) * TINYLLAMA["hidden_size"]}
        yield Candidate(FILTERED, functools.partial(run, out), drop, (baseline,), work)


@dataclass(frozen=True)
class Suite:
    build: Callable[[Case, Skip], Iterator[Candidate]]
    drops: tuple[float, ...] = (TRIAL_DROP,)  # none in an inference suite
    lengths: tuple[int, ...] = (TRAINING_TOKENS,)
    layers: tuple[int, int] | None = BENCH_LAYERS  # on a CPU, on a GPU
    rounds: tuple[int, int] = BENCH_ROUNDS
    compiles: bool = False  # for one shape, or is slow to build, so it warms up at full size
    cpu_batch: int = BENCH_BATCH[0]
    gpu_batch: int = BENCH_BATCH[1]
    gpu_lengths: tuple[int, ...] = ()  # more, that would take a CPU too long
    budgeted: bool = False
    dtype: torch.dtype | None = None  # whatever the CPU
    cpu_dtype: torch.dtype | None = None
    target: Callable[[str, Case, str, str], float | None] | None = None  # of an inference suite


_PREFILL: dict[str, Any] = {"budgeted": True, "target": prefill_suites.target}
_BOF4: dict[str, Any] = {"compiles": True, "gpu_batch": 1, "dtype": torch.bfloat16, "target": bof4_suites.target}

SUITES = {
    "train": Suite(_train, (TRIAL_DROP, 0.0, 0.25, 0.75)),
    "attention": Suite(
        _attention, (TRIAL_DROP, 0.25, 0.75), (TRAINING_TOKENS, 512, 1024, 2048, 8192, 16384), layers=None
    ),
    "checkpointing": Suite(_checkpointing),
    "recomputation": Suite(_recomputation, (0.0,), (512,), rounds=(9, 9), compiles=True),
    "peers": Suite(_peers, compiles=True),
    "memory": Suite(_memory, layers=(SMOLLM2["num_hidden_layers"],) * 2, rounds=(1, 1)),
    "host": Suite(
        host_suite.host,
        lengths=(64,),
        layers=(host_suite.NARROW["num_hidden_layers"],) * 2,
        rounds=(15, 15),
        compiles=True,
        gpu_batch=1,
        cpu_dtype=torch.float32,  # in bf16, a CPU spends longer in each op, which would flatter us
    ),
    "exact": Suite(exact_suite.exact, (0.0,), (512,), compiles=True, cpu_batch=8, gpu_batch=32),
    "compiled": Suite(exact_suite.compiled, (0.0,), (512,), compiles=True, cpu_batch=8, gpu_batch=32),
    "steps": Suite(steps_suite.steps, (0.0,), (896,), rounds=(3, 3), gpu_batch=1, gpu_lengths=(7168,)),
    "tree": Suite(
        tree_suite.tree,
        (0.0,),
        (1024,),
        layers=None,
        compiles=True,
        cpu_batch=64,
        gpu_batch=64,
        cpu_dtype=torch.float32,
    ),
    "compact": Suite(compact_suite.compact, (0.0,), (512,), cpu_batch=8, gpu_batch=32),
    "hybrid": Suite(
        hybrid_suite.hybrid,
        (0.0,),
        (1792,),
        (4, 24),
        (3, 3),
        gpu_batch=1,
        gpu_lengths=(14336,),
        cpu_dtype=torch.float32,
    ),
    "prefill": Suite(
        prefill_suites.attention,
        drops=(),
        lengths=(32768, 128, 512, 1024, 1281, 2048, 4096, 6145, 8192, 16384),  # selection begins at the odd ones
        layers=None,
        gpu_batch=1,
        gpu_lengths=(131072,),
        **_PREFILL,
    ),
    "first-token": Suite(
        prefill_suites.first_token, (), (32768,), (4, SMOLLM2["num_hidden_layers"]), gpu_batch=1, **_PREFILL
    ),
    "decode": Suite(
        prefill_suites.decode,
        (),
        (32768, 2048, 8192),
        None,
        (7, 7),
        True,
        1,
        1,
        (131072,),
        dtype=torch.bfloat16,
        **_PREFILL,
    ),
    "next-token": Suite(
        prefill_suites.next_token,
        (),
        (32768,),
        (SMOLLM2["num_hidden_layers"],) * 2,
        gpu_batch=1,
        dtype=torch.bfloat16,
        **_PREFILL,
    ),
    "bof4": Suite(bof4_suites.layer, (), (1, 8, 32, 64, 128, 256), None, (7, 7), gpu_lengths=(2, 4, 16), **_BOF4),
    "experts": Suite(bof4_suites.experts, (), (1, 16), None, (7, 7), gpu_lengths=(4096,), **_BOF4),
    "generate": Suite(bof4_suites.generate, (), (32,), (SMOLLM2_360M["num_hidden_layers"],) * 2, (3, 3), **_BOF4),
    "quantize": Suite(bof4_suites.quantize, (), (1,), (SMOLLM2_360M["num_hidden_layers"],) * 2, (2, 2), **_BOF4),
}
