"""Launches the attention kernels of csrc/training. Arguments are as in `spans_reference`."""

import ctypes
import math

import torch
from torch import Tensor

from centrifuge._runtime import native
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels._derived import derived

_Problem = native.structure(
    "queries keys kv_heads group dim splits kept", "scale softcap", "bounds ends q dout k v out dq lse dk dv scratch"
)


def _widen(x: Tensor) -> Tensor:
    """Contiguous fp32, with the head size padded to whole vectors."""
    if padding := -x.shape[-1] % 16:
        x = torch.constant_pad_nd(x, (0, padding))
    return (x if x.dtype == torch.float32 else x.to(torch.float32, memory_format=torch.contiguous_format)).contiguous()


def _narrow(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    x = x if x.shape[-1] == dim else x.narrow(-1, 0, dim)
    return (x if x.dtype == dtype else x.to(dtype, memory_format=torch.contiguous_format)).contiguous()


def _launch(kernel: str, scale: float, softcap: float | None, splits: int, **tensors: Tensor) -> None:
    q, threads = tensors["q"], torch.get_num_threads()
    (queries, heads, dim), (kv_heads, keys, _) = q.shape, tensors["k"].shape
    kernels, kept = native.library(), tensors["dk"].shape[-2] if "dk" in tensors else 0
    tensors["scratch"] = q.new_empty(threads, kernels.centrifuge_attention_scratch(dim))
    pointers = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    problem = _Problem(queries, keys, kv_heads, heads // kv_heads, dim, splits, kept, scale, softcap or 0.0, **pointers)
    getattr(kernels, f"centrifuge_attention_{kernel}")(ctypes.byref(problem), native.best_isa(), threads)


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    dtype, dim = q.dtype, q.shape[-1]
    q, k, v = _widen(q), _widen(k.transpose(0, 1)), _widen(v.transpose(0, 1))
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:2])
    _launch("forward", scale, softcap, 1, bounds=spans.bounds, ends=spans.ends, q=q, k=k, v=v, out=out, lse=lse)
    return _narrow(out, dim, dtype), lse


def _kept_first(spans: Spans, kept: Tensor) -> tuple[Tensor, Spans]:
    """An order of the keys with the kept ones first, and each query's bounds among those and among the others."""
    is_dropped = torch.ones_like(spans.ends, dtype=torch.bool).index_fill_(0, kept, False)
    dropped = is_dropped.nonzero()[:, 0]
    first, second = spans.of_keys(kept), spans.of_keys(dropped)
    bounds, ends = torch.cat((first.bounds, second.bounds + len(kept))), torch.cat((first.ends, second.ends))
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
    dtype, dim, (count, kv_heads, _), threads = q.dtype, q.shape[-1], k.shape, torch.get_num_threads()
    if kept is not None and len(kept) < count:
        order, spans = derived(spans.bounds, "kept first", lambda: _kept_first(spans, kept))
        count, k, v = len(kept), k.index_select(0, order), v.index_select(0, order)
    q, dout, out, k, v = map(_widen, (q, dout, out, k.transpose(0, 1), v.transpose(0, 1)))
    # Enough tasks to give every thread an equal number, or failing that, four each.
    splits = min(threads // math.gcd(threads, kv_heads), math.ceil(4 * threads / kv_heads))
    dq, dkv = torch.empty_like(q), q.new_zeros(2, splits, kv_heads, count, q.shape[2])
    tensors = dict(
        zip(("dout", "dq", "dk", "dv", "bounds", "ends"), (dout, dq, *dkv.unbind(), *spans[:2]), strict=True)
    )
    _launch("backward", scale, softcap, splits, q=q, k=k, v=v, out=out, lse=lse, **tensors)
    dk, dv = (_narrow((x.sum(0) if splits > 1 else x[0]).transpose(0, 1), dim, dtype) for x in dkv)
    return _narrow(dq, dim, dtype), dk, dv
