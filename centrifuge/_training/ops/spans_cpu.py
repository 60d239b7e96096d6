"""Launches the attention kernels of csrc/training. Arguments are as in `spans_reference`."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import native
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels._derived import derived

_Problem = native.structure(
    "queries keys kv_heads group dim splits kept", "scale softcap", "bounds ends q dout k v out dq lse dk dv"
)


_WORTH_THREADS = 2**19  # products, below which waking the other threads takes longer than the backward


def _widen(x: Tensor) -> Tensor:
    """Contiguous fp32, with the head size padded to whole vectors."""
    if padding := -x.shape[-1] % 16:
        x = torch.constant_pad_nd(x, (0, padding))
    if x.dtype != torch.float32:
        x = x.to(torch.float32, memory_format=torch.contiguous_format)
    return x.contiguous()


def _narrow(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Inverse of `_widen`."""
    if dim % 16:
        x = x.narrow(-1, 0, dim)
    if dtype != torch.float32:
        x = x.to(dtype, memory_format=torch.contiguous_format)
    return x.contiguous()


def _problem(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans) -> Any:
    """What both kernels read. It holds no tensor, so the caller must."""
    queries, heads, dim = q.shape
    kv_heads, keys, _ = k.shape
    problem = _Problem(queries, keys, kv_heads, heads // kv_heads, dim)
    problem.bounds = spans.bounds.data_ptr()
    problem.ends = spans.ends.data_ptr()
    problem.q = q.data_ptr()
    problem.k = k.data_ptr()
    problem.v = v.data_ptr()
    problem.out = out.data_ptr()
    problem.lse = lse.data_ptr()
    return problem


def _launch(kernel: str, problem: Any, scale: float, softcap: float | None, threads: int) -> None:
    problem.scale = scale
    problem.softcap = softcap or 0.0
    getattr(native.library(), f"centrifuge_attention_{kernel}")(ctypes.byref(problem), native.best_isa(), threads)


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    queries, heads, dim = q.shape
    q = _widen(q)
    k = _widen(k.transpose(0, 1))
    v = _widen(v.transpose(0, 1))
    out = torch.empty_like(q)
    lse = q.new_empty(queries, heads)
    _launch("forward", _problem(q, k, v, out, lse, spans), scale, softcap, torch.get_num_threads())
    return _narrow(out, dim, dtype), lse


def _kept_first(spans: Spans, kept: Tensor) -> tuple[Tensor, Spans]:
    """An order of the keys with the kept ones first, and each query's bounds among those and among the others."""
    is_dropped = torch.ones_like(spans.ends, dtype=torch.bool).index_fill_(0, kept, False)
    dropped = is_dropped.nonzero()[:, 0]
    first = spans.of_keys(kept)
    second = spans.of_keys(dropped)
    bounds = torch.cat((first.bounds, second.bounds + len(kept)))
    ends = torch.cat((first.ends, second.ends))
    return torch.cat((kept, dropped)), Spans(bounds, ends)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Spans,
    scale: float,
    softcap: float | None,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = q.dtype
    count, kv_heads, dim = k.shape
    threads = torch.get_num_threads() if q.numel() * count > _WORTH_THREADS else 1
    if kept is not None and len(kept) < count:
        order, spans = derived(spans.bounds, "kept first", lambda: _kept_first(spans, kept))
        count = len(kept)
        k = k.index_select(0, order)
        v = v.index_select(0, order)
    q, dout, out, k, v = map(_widen, (q, dout, out, k.transpose(0, 1), v.transpose(0, 1)))

    # Enough tasks to give every thread an equal number, or failing that, four each. Each has its own dk and dv.
    splits = min(threads // math.gcd(threads, kv_heads), math.ceil(4 * threads / kv_heads))
    dq = torch.empty_like(q)
    dk = q.new_zeros(splits * kv_heads, count, q.shape[2])
    dv = torch.zeros_like(dk)
    problem = _problem(q, k, v, out, lse, spans)
    problem.splits = splits
    problem.kept = count
    problem.dout = dout.data_ptr()
    problem.dq = dq.data_ptr()
    problem.dk = dk.data_ptr()
    problem.dv = dv.data_ptr()
    _launch("backward", problem, scale, softcap, threads)

    if splits > 1:
        dk = dk.unflatten(0, (splits, kv_heads)).sum(0)
        dv = dv.unflatten(0, (splits, kv_heads)).sum(0)
    return _narrow(dq, dim, dtype), _narrow(dk.transpose(0, 1), dim, dtype), _narrow(dv.transpose(0, 1), dim, dtype)
