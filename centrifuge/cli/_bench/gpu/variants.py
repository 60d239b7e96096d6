"""The kernels' variants that the benchmarks launch: the real launchers at the real sizes, on the meta device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from centrifuge._bof4 import launching, storage
from centrifuge._bof4.methods import method_of
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Packed
from centrifuge._quoka import planning
from centrifuge._quoka.heads import queries_of
from centrifuge._quoka.launching import index_keys, launch
from centrifuge._quoka.options import BUDGET, HEADS, RULES, decode_rule, model_rule
from centrifuge._quoka.reference import Softmax
from centrifuge._training.ops.head import CrossEntropy
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.visibility import Visibility
from centrifuge.cli._bench import bof4_suites, prefill_suites
from centrifuge.cli._bench import command as bench_command
from centrifuge.cli._bench.host_suite import NARROW
from centrifuge.cli._shared.cases import SMOLLM2, SMOLLM2_360M, TINYLLAMA

META, BF16 = torch.device("meta"), torch.bfloat16
Heads = tuple[int, int, int]  # of queries, of keys, and their size


def _empty(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def heads_of(shape: dict[str, Any]) -> Heads:
    heads = shape["num_attention_heads"]
    return heads, shape["num_key_value_heads"], shape["hidden_size"] // heads


def _half_of_the_rows() -> Rows:
    case = bench_command._standard("train", META)
    return Rows(_empty(case.batch, case.tokens, dtype=torch.bool), "triton", case.batch * case.tokens // 2)


def attention(heads: Heads, forward: bool = False, dtype: torch.dtype = BF16, softcap: float | None = None) -> None:
    """Launches attention with its gathers.

    Our forward runs where a layer is computed again, or no library knows its mask.
    """
    batch, seq = (rows := _half_of_the_rows()).keep.shape
    op = Attention(Visibility().spans(batch, seq, META), 0.1, softcap, "triton")
    q, k = (_empty(*rows.keep.shape, count, heads[2], dtype=dtype) for count in heads[:2])
    saved = Saved(q, k, k, q, _empty(*q.shape[:3], dtype=torch.float32).mT.contiguous().mT).on(rows)
    if forward:
        op.forward_on(rows, saved.q, k, k, None)
    else:
        op.backward(saved, rows, saved.out)
        every = Rows(rows.keep, "triton", rows.keep.numel())  # as in an exact step
        op.backward(Saved(q, k, k, q, _empty(*q.shape[:3], dtype=torch.float32)).on(every), every, q.flatten(0, 1))


def head(shape: dict[str, Any], dtype: torch.dtype = BF16, softcap: float | None = None) -> None:
    rows, op = _half_of_the_rows(), CrossEntropy("triton", 1.0, softcap)
    x = rows.gather(_empty(*rows.keep.shape, shape["hidden_size"], dtype=dtype))
    weight = _empty(shape["vocab_size"], shape["hidden_size"], dtype=dtype)
    lse = op.of_head(x, weight, None, rows.index).lse
    dx: Any = op.head_gradients(x, weight, None, rows.index, lse, lse, (True, True, False))[0]
    rows.scatter(dx)


def prefill(heads: Heads, rule: str, length: int = 32768, paged: bool = False) -> None:
    q, k = (_empty(1, count, length, heads[2]) for count in heads[:2])
    chosen = model_rule(rule)
    if rule == HEADS:
        chosen = chosen.with_queries(queries_of([[0, 0], [0, heads[0] - 1]], chosen, 0, range(heads[0])))
    if paged:
        starts, table = _empty(2, dtype=torch.int64), _empty(1, length // 16, dtype=torch.int32)
        plan = planning.plan_paged(chosen, length, starts, starts[1:], None, table, 16, length, "triton")
    else:
        plan = planning.plan_batch(chosen, q, length, None, 0, "triton")
    launch("triton", q, k, k, q, plan, Softmax(0.1))


def decode(heads: Heads, length: int = 131072, page: int = 0) -> None:
    q, k = _empty(1, heads[0], 1, heads[2]), _empty(1, heads[1], length, heads[2])
    index, table = _empty(1, heads[1], length // 32, planning.row_words(heads[2]), dtype=torch.int32), None
    if page:
        table = _empty(1, length // page, dtype=torch.int32)
    plan = planning.Plan(decode_rule(BUDGET), _empty(1, 5, dtype=torch.int32), length, BUDGET - 1, table, page, index)
    index_keys("triton", k, index, _empty(1, 2, dtype=torch.int32), plan)
    launch("triton", q, k, k, q, plan, Softmax(0.1))


def _packed(shape: tuple[int, int], block: int, experts: int = 1) -> Packed:
    return storage.empty(experts * shape[0], shape[1], block, 5, experts)


def experts(shape: tuple[int, int], count: int, transposed: bool) -> None:
    from centrifuge.kernels.bof4 import _launch

    x, ends = _empty(count, shape[not transposed]), _empty(bof4_suites.EXPERTS, dtype=torch.int32)
    _launch.grouped(x, _packed(shape, 64, len(ends)), ends, shape[1], transposed)


def product(shape: tuple[int, int], count: int, biased: bool, dtype: torch.dtype = BF16, block: int = 64) -> None:
    x, bias = _empty(count, shape[1], dtype=dtype), _empty(shape[0], dtype=dtype) if biased else None
    launching.fused_linear(x, _packed(shape, block), bias, "triton")


def codes(shape: tuple[int, int], dtype: torch.dtype = BF16, block: int = 64) -> None:
    """Quantizing, and its reverse."""
    from centrifuge.kernels.bof4 import _launch

    packed, weight = _packed(shape, block), _empty(*shape, dtype=dtype)
    _launch.dequantize(packed, weight)
    _launch.quantize(weight, weight[0].float(), method_of(Recipe(block_size=block)), (*packed[:2], weight.bool()))


def of_the_benchmarks() -> dict[str, Callable[[], None]]:
    """The launches by name: the suite, and then the part."""
    part, found = functools.partial, dict[str, Callable[[], None]]()
    for suite, shape in {"train": TINYLLAMA, "memory": SMOLLM2, "host": NARROW}.items():
        found[f"{suite}: attention"] = part(attention, heads_of(shape))
        found[f"{suite}: head"] = part(head, shape)
    found["checkpointing: attention"] = part(attention, heads_of(TINYLLAMA), forward=True)
    for rule in (HEADS, *RULES):
        found[f"prefill: {rule}"] = part(prefill, prefill_suites.HEADS, rule)
        found[f"first-token: {rule}"] = part(prefill, heads_of(SMOLLM2), rule)
    found["decode"] = part(decode, prefill_suites.HEADS)
    found["next-token"] = part(decode, heads_of(SMOLLM2), 32768)
    for count in (1, 16, 32):
        found[f"bof4: {count} rows"] = part(product, bof4_suites.SHAPE, count, True)
    found["bof4: codes"] = part(codes, bof4_suites.SHAPE)
    for name, size in {
        "up": (2 * bof4_suites.INNER, bof4_suites.HIDDEN),
        "down": (bof4_suites.HIDDEN, bof4_suites.INNER),
    }.items():
        for way, call in {"one token": (8, False), "many": (4096, False), "gradient": (4096, True)}.items():
            found[f"experts: {name}, {way}"] = part(experts, size, *call)
    hidden, wide = SMOLLM2_360M["hidden_size"], SMOLLM2_360M["intermediate_size"]
    for size in ((wide, hidden), (hidden, wide)):
        found |= {f"generate: {count} rows of {size[1]}": part(product, size, count, False) for count in (1, 16)}
    return found
