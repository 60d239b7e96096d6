"""Plain causal attention with its log-sum-exp, from the fastest library at hand."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten


@functools.cache
def _flash_attn() -> Callable[..., Any] | None:
    if importlib.util.find_spec("flash_attn") is None:
        return None
    return getattr(importlib.import_module("flash_attn"), "flash_attn_func", None)


def provider(q: Tensor, k: Tensor, v: Tensor, scale: float) -> str | None:
    """Follows SDPA's own choice, so `sdpa_kernel` applies. None where it has no kernel with an LSE."""
    if q.device.type == "cpu":
        return "PyTorch CPU"
    choice = SDPBackend(torch._fused_sdp_choice(q, k, v, is_causal=True, scale=scale, enable_gqa=True))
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
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True, scale=scale)
    elif name == "PyTorch flash":
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=scale)
    else:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, scale=scale)
    return out.transpose(1, 2).contiguous(), lse.reshape(q.shape[:3]).transpose(1, 2)
