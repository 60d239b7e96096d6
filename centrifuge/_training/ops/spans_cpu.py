"""Launches the attention kernels of csrc/training. Arguments are as in `spans_reference`."""

import ctypes
import math

import torch
from torch import Tensor

from centrifuge._runtime import native

_Problem = native.structure(
    "queries keys kv_heads group dim splits kept", "scale softcap", "spans q dout k v out dq lse dk dv scratch"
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
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    dtype, dim = q.dtype, q.shape[-1]
    q, k, v = _widen(q), _widen(k.transpose(0, 1)), _widen(v.transpose(0, 1))
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:2])
    _launch("forward", scale, softcap, 1, spans=spans, q=q, k=k, v=v, out=out, lse=lse)
    return _narrow(out, dim, dtype), lse


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Tensor,
    scale: float,
    softcap: float | None,
    kept: int,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, dim, kv_heads, threads = q.dtype, q.shape[-1], k.shape[1], torch.get_num_threads()
    q, dout, out, k, v = map(_widen, (q, dout, out, k.transpose(0, 1), v.transpose(0, 1)))
    # Enough tasks to give every thread an equal number, or failing that, four each.
    splits = min(threads // math.gcd(threads, kv_heads), math.ceil(4 * threads / kv_heads))
    dq, dkv = torch.empty_like(q), q.new_zeros(2, splits, kv_heads, kept, q.shape[2])
    gradients = dict(zip(("dout", "dq", "dk", "dv"), (dout, dq, *dkv.unbind()), strict=True))
    _launch("backward", scale, softcap, splits, spans=spans, q=q, k=k, v=v, out=out, lse=lse, **gradients)
    dk, dv = _narrow((dkv.sum(1) if splits > 1 else dkv.squeeze(1)).transpose(1, 2), dim, dtype).unbind()
    return _narrow(dq, dim, dtype), dk, dv
