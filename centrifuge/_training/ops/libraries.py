"""Causal attention with its log-sum-exp, over whole sequences or runs of any lengths, from the fastest library."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from centrifuge._runtime import private
from centrifuge.kernels import _tuning


@functools.cache
def _flash_attn() -> Callable[..., Any] | None:
    """None too if it fails to import, as one built for another torch does. PyTorch has the same kernel."""
    try:
        return importlib.import_module("flash_attn").flash_attn_func
    except Exception:
        return None


def provider(q: Tensor, k: Tensor, v: Tensor, scale: float) -> str | None:
    """Follows SDPA's own choice, so `sdpa_kernel` applies. None where it has no kernel with an LSE."""
    if q.is_cpu:
        return "PyTorch CPU"
    choice = SDPBackend(private.sdpa_choice(q, k, v, is_causal=True, scale=scale, enable_gqa=True))
    if choice == SDPBackend.CUDNN_ATTENTION:
        return "cuDNN"
    if choice == SDPBackend.FLASH_ATTENTION and q.shape[-1] % 8 == 0:
        return "flash-attn" if _flash_attn() else "PyTorch flash"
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


def varlen_provider(q: Tensor) -> str | None:
    """For SDPA's layout. None on a CPU, where our own kernel is as fast, and on a GPU whose table says the same."""
    if q.is_cpu or q.itemsize != 2 or q.shape[3] % 8 or not _tuning.setting(q.device, "attention.varlen", True):
        return None
    if torch.cuda.is_current_stream_capturing():  # finding the runs waits for the device
        return None
    has_flash = torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.is_flash_attention_available()
    return "PyTorch flash" if has_flash else None


def varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor, longest: int, scale: float
) -> tuple[Tensor, Tensor]:
    """q, k, v and out are [rows, heads, dim], and lse is [rows, heads].

    Never cuDNN's: torch rules it out for causal runs, and it would build a plan for each new shape.
    """
    q, k, v = (x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    out, lse, *_ = private.flash_by_runs(
        q, k, v, boundaries, boundaries, longest, longest, 0.0, True, False, scale=scale
    )
    return out.contiguous(), lse.transpose(0, 1)


def _is_aligned(x: Tensor) -> bool:
    return x.stride(2) == 1 and not (x.stride(0) | x.stride(1) | x.storage_offset()) % 8
