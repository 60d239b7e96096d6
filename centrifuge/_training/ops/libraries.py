"""Causal attention with its log-sum-exp from the fastest library."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from centrifuge._runtime import private


@functools.cache
def _flash_attn() -> Callable[..., Any] | None:
    """flash-attn's interface, or None if it fails to import, as one built for another torch does.

    PyTorch has the same kernel.
    """
    try:
        return importlib.import_module("flash_attn").flash_attn_func
    except Exception:
        return None


def has_flash_attn() -> bool:
    return _flash_attn() is not None


def provider(q: Tensor, k: Tensor, v: Tensor, scale: float) -> str | None:
    """Follows SDPA's own choice, so `sdpa_kernel` applies. None where it has no kernel with an LSE."""
    if q.is_cpu:
        return "PyTorch CPU"
    choice = SDPBackend(private.sdpa_choice(q, k, v, is_causal=True, scale=scale, enable_gqa=True))
    if choice == SDPBackend.CUDNN_ATTENTION:
        return "cuDNN"
    if choice == SDPBackend.FLASH_ATTENTION and q.shape[-1] % 8 == 0:
        return "flash-attn" if has_flash_attn() else "PyTorch flash"
    return None


def forward(name: str, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """q, k and v in SDPA's layout; out [batch, seq, heads, dim] and lse [batch, seq, heads]."""
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    if name == "flash-attn" and (flash := _flash_attn()):
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        out, lse, _ = flash(*inputs, softmax_scale=scale, causal=True, return_attn_probs=True)
        return out, lse.transpose(1, 2)
    if name == "cuDNN":
        out, lse, *_ = private.cudnn_attention(q, k, v, None, True, 0.0, True, scale=scale)
    elif name == "PyTorch flash":
        out, lse, *_ = private.flash_attention(q, k, v, 0.0, True, scale=scale)
    else:
        out, lse = private.cpu_attention(q, k, v, 0.0, True, scale=scale)
    return out.transpose(1, 2).contiguous(), (lse if lse.dim() == 3 else lse.reshape(q.shape[:3])).transpose(1, 2)


def version(name: str) -> str:
    """Of a library that does not come with torch."""
    if name == "cuDNN":
        return str(torch.backends.cudnn.version())
    return importlib.import_module("flash_attn").__version__ if name == "flash-attn" else ""
