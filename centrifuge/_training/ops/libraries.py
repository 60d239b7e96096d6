"""Causal attention with its log-sum-exp from the fastest library, and where a library beats our own kernels."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from centrifuge._runtime import private
from centrifuge._training.ops import spans_merged
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels import _tuning


@functools.cache
def _flash_attn() -> Callable[..., Any] | None:
    """flash-attn's interface, or None if it fails to import, as one built for another torch does.

    PyTorch has the same kernel.
    """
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


def is_faster_merged(q: Tensor, spans: Spans) -> bool:
    """Whether PyTorch's flash kernels take this tree, and beat ours on it. q is [rows, heads, dim].

    Never cuDNN's: torch rules it out for causal runs, and it would build a plan for each new shape.
    """
    if q.is_cpu:  # ours have won at every size, where the CPU has no 16-bit products
        return _tuning.setting(q.device, "attention.merged", False) and spans_merged.nodes(spans) is not None
    has_flash = torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.is_flash_attention_available()
    if not has_flash or q.itemsize != 2 or q.shape[2] % 8 or torch.cuda.is_current_stream_capturing():
        return False
    trees = _tuning.setting(q.device, "attention.merged", False)
    documents = _tuning.setting(q.device, "attention.varlen", True)
    nodes = spans_merged.nodes(spans) if trees or documents else None
    return nodes is not None and (trees if any(depth for *_, depth in nodes) else documents)
