"""The settings of a tuning table, the values to try for each, and how one is chosen.

A trial times two ways to do the same work, turn by turn, and returns the first's time over the second's.
"""

import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime.errors import OutOfResources

import centrifuge
from centrifuge._bof4 import launching
from centrifuge._bof4 import products as bof4_products
from centrifuge._training.ops.passes import Attention
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.visibility import Visibility
from centrifuge.cli._bench import bof4_suites, prefill_suites
from centrifuge.cli._bench import command as bench_command
from centrifuge.cli._bench.gpu import variants
from centrifuge.cli._shared.cases import TINYLLAMA, llama, tokens, twin
from centrifuge.cli._shared.machine import now, timed_step
from centrifuge.kernels import _tuning

_MARGIN = 0.97  # a smaller gain may be noise
_TOLERANCE = 2e-2
# (ROWS, STEP, warps, stages)
_TILINGS = (128, 64, 8, 3), (128, 128, 8, 2), (128, 32, 8, 3), (64, 64, 4, 3), (64, 128, 4, 2), (64, 32, 4, 4)
_SCORING = (128, 128, 8, 3), (128, 64, 8, 4), (64, 128, 4, 3)

Work = Callable[[], Tensor]
Ratios = dict[Any, float]


class Knob(NamedTuple):
    name: str
    values: tuple[Any, ...]
    measure: Callable[[torch.device, "Knob", Any], float]
    choose: Callable[["Knob", Ratios], Any]  # None leaves it as it is
    launch: Callable[[], None] | None = None  # its kernels, for compiling them ahead


def _randn(device: torch.device, *shape: int) -> Tensor:
    """Triton's interpreter has no bf16."""
    return torch.randn(shape, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float16)


def _ratio(device: torch.device, ours: Callable[[], object], theirs: Callable[[], object]) -> float:
    def seconds(work: Callable[[], object]) -> float:
        start = now(device)
        work()
        return now(device) - start

    return statistics.median(seconds(ours) / seconds(theirs) for _ in range(5 if device.type == "cuda" else 1))


def _ahead_of_the_host(device: torch.device, work: Callable[[], object]) -> Callable[[], object]:
    if device.type != "cuda":
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(3):
            work()
    return graph.replay


def _checked_ratio(device: torch.device, ours: Work, theirs: Work) -> float:
    """The time of ours over theirs. Both must give the same result."""
    try:
        got, want = ours().float(), theirs().float()
    except OutOfResources:
        return math.inf
    if not (error := (got - want).norm() / want.norm()) < _TOLERANCE:
        raise AssertionError(f"the result differs by {error:.1e}")
    return _ratio(device, *(_ahead_of_the_host(device, work) for work in (ours, theirs)))


def _with_setting(build: Callable[[torch.device], Work], device: torch.device, knob: Knob, value: Any) -> float:
    work = build(device)

    def changed() -> Tensor:
        with _tuning.trying(device, {knob.name: value}):
            return work()

    return _checked_ratio(device, changed, work)


def _qkv(device: torch.device, heads: variants.Heads, batch: int, length: int) -> list[Tensor]:
    return [_randn(device, batch, length, count, heads[2]).transpose(1, 2) for count in (heads[0], heads[1], heads[1])]


def _batch(device: torch.device) -> tuple[int, int]:
    case = bench_command._standard("train", device)
    return (case.batch, case.tokens) if device.type == "cuda" else (1, 24)


def _attention(kernel: str, heads: variants.Heads, device: torch.device) -> Work:
    (q, k, v), op = (
        _qkv(device, heads, *_batch(device)),
        Attention(Visibility().spans(*_batch(device), device), heads[2] ** -0.5, None, "triton"),
    )
    rows = Rows(torch.rand(_batch(device), device=device) < 0.5, "triton")
    saved = op.forward(q, k, v).on(rows)
    dout = torch.randn_like(saved.out)
    if kernel == "forward":
        return lambda: op.forward_on(rows, saved.q, saved.k, saved.v, None).out
    return lambda: torch.cat(op.backward(saved, rows, dout), 1)


def _prefill(heads: variants.Heads, device: torch.device) -> Work:
    length, budget = (32768, 1024) if device.type == "cuda" else (200, 8)
    q, k, v = (x.contiguous() for x in _qkv(device, heads, 1, length))
    return partial(centrifuge.ops.quoka_attention, q, k, v, budget, rule="pooled", backend="triton")


def _sparse_over_dense(rule: str, device: torch.device, _: Knob, length: int) -> float:
    """Sparse attention's time over dense, with the host's time, which is what a short prompt waits for."""
    q, k, v = (x.contiguous() for x in _qkv(device, prefill_suites.HEADS, 1, length))
    sparse = partial(centrifuge.ops.quoka_attention, q, k, v, rule=rule, backend="triton")
    dense = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    sparse(), dense()
    return _ratio(device, sparse, dense)


def _products(shape: tuple[int, int], count: int, way: Any, backend: str, device: torch.device) -> Work:
    """Products of several copies of the weights, so that each is cold in cache."""
    torch.manual_seed(0)  # so that two ways get the same input
    x = _randn(device, count, shape[1])
    layers = bof4_suites._copies("BOF4", device, x.dtype, shape)[: 8 if device.type == "cuda" else 1]
    return lambda: [way(x, layer._packed, layer.bias, backend) for layer in layers][-1]


def _fused_over_dense(device: torch.device, _: Knob, count: int) -> float:
    ways = launching.fused_linear, launching.dense_linear
    fused, dense = (_products(bof4_suites.SHAPE, count, way, "triton", device) for way in ways)
    return _checked_ratio(device, fused, dense)


def _cuda_over_triton(device: torch.device, _: Knob, count: int) -> float:
    if reason := bof4_products.declines("cuda", device, torch.bfloat16):
        print(f"not measured, as {reason}")
        return math.inf
    product = partial(_products, bof4_suites.SHAPE, count, launching.fused_linear)
    return _checked_ratio(device, product("cuda", device), product("triton", device))


def _patched_over_stock(device: torch.device, _: Knob, length: int) -> float:
    case = dataclasses.replace(
        bench_command._standard("train", device), batch=1, tokens=length, layers=11 if device.type == "cuda" else 1
    )
    stock = llama(case)
    steps = [partial(timed_step, model, tokens(case, stock)) for model in (centrifuge.patch(twin(stock), 0.5), stock)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Centrifuge expects no gain")
        for step in steps:
            step()
        return _ratio(device, *steps)


def fastest(_: Knob, ratios: Ratios) -> Any:
    return min((value for value, ratio in ratios.items() if ratio < _MARGIN), key=ratios.__getitem__, default=None)


def always_faster(knob: Knob, ratios: Ratios) -> bool | None:
    """A value whose trial failed counts as slower."""
    return all(ratios.get(value, math.inf) < _MARGIN for value in knob.values) if ratios else None


def last_slower(knob: Knob, ratios: Ratios) -> int | None:
    """The size above which the first way is always faster: midway between two that were tried."""
    if ratios.keys() != set(knob.values):
        return None
    slower = max((value for value in knob.values if ratios[value] >= 1), default=knob.values[0] // 2)
    return (slower + min((value for value in knob.values if value > slower), default=2 * slower)) // 2


def last_faster(knob: Knob, ratios: Ratios) -> int | None:
    """The size up to which the first way is always faster."""
    if ratios.keys() != set(knob.values):
        return None
    slower = min((value for value in knob.values if ratios[value] >= 1), default=math.inf)
    return max((value for value in knob.values if value < slower), default=knob.values[0] // 2)


def _least_work(knob: Knob, ratios: Ratios) -> int | None:
    (heads, kv_heads, dim), length = variants.heads_of(TINYLLAMA), last_slower(knob, ratios)
    return length and length * TINYLLAMA["hidden_size"] * (
        2 * (heads + kv_heads) * dim + 3 * TINYLLAMA["intermediate_size"]
    )


def knobs(device: torch.device) -> list[Knob]:
    """The settings to tune.

    Those that the headline cases use come first, and each crossover after the tiles on which it depends.
    """
    full = device.type == "cuda"

    def tiles(name: str, values: tuple[Any, ...], build: Any, launch: Callable[[], None]) -> Knob:
        return Knob(name, values if full else values[-1:], partial(_with_setting, build), fastest, launch)

    def attention(heads: variants.Heads, *kernels: str) -> list[Knob]:
        launches = {name: partial(variants.attention, heads, name == "forward") for name in kernels}
        return [
            tiles(f"attention.{x}.{heads[2]}", _TILINGS, partial(_attention, x, heads), launches[x]) for x in kernels
        ]

    def prefill(heads: variants.Heads) -> list[Knob]:
        parts = partial(_prefill, heads), partial(variants.prefill, heads, "pooled")
        return [
            tiles(f"quoka.{x}.{heads[2]}", values, *parts) for x, values in (("score", _SCORING), ("attend", _TILINGS))
        ]

    def products(size: str, shape: tuple[int, int], *counts: int) -> list[Knob]:
        found = []
        for count in counts:
            build = partial(_products, shape, 1 if count == 8 else count, launching.fused_linear, "triton")
            launch = partial(variants.product, shape, count, True)
            found.append(tiles(f"bof4.{count}.{size}", (4, 8, 16), build, launch))
        return found

    def sizes(*values: int) -> tuple[int, ...]:
        return values if full else (24,)

    def crossover(name: str, rule: str, *lengths: int) -> Knob:
        return Knob(name, sizes(*lengths), partial(_sparse_over_dense, rule), last_slower)

    narrow, wide = (variants.heads_of(TINYLLAMA), prefill_suites.HEADS) if full else ((2, 1, 16),) * 2
    few = (4096, 4096) if full else (32, 64)
    first = [*attention(narrow, "dq", "dkdv"), *prefill(wide)]
    first += products("many", bof4_suites.SHAPE, 8, 16, 32) if full else products("few", few, 8)
    first += [
        Knob("bof4.cuda", (1, 8, 16), _cuda_over_triton, always_faster),
        Knob("bof4.fused_rows", sizes(32, 64, 128, 256), _fused_over_dense, last_faster),
        crossover("quoka.crossover", "pooled", 2048, 4096, 6144, 8192, 12288, 16384, 24576),
        crossover("quoka.crossover.all", "all", 4096, 8192, 12288, 16384, 32768, 65536),
        Knob("training.least_work", sizes(1024, 2048, 4096, 8192, 16384), _patched_over_stock, _least_work),
        *attention(narrow, "forward"),
    ]
    return first + ([*attention(wide, "dq", "dkdv", "forward"), *products("few", few, 8, 16, 32)] if full else [])


def trial(device: torch.device, knob: Knob, value: Any, settings: dict[str, Any]) -> float:
    """`settings` are those chosen so far."""
    torch.manual_seed(0)
    with _tuning.trying(device, settings):
        return knob.measure(device, knob, value)
