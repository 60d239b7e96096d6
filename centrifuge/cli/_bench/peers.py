"""The strongest stock ways to train: padding-free flash attention, Liger's kernels, and compiled layers."""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from centrifuge._runtime import private
from centrifuge._runtime.swapping import all_swapped

_BY_DOCUMENT = "centrifuge_bench_by_document"


def liger_declines(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "its kernels need a GPU"
    return None if importlib.util.find_spec("liger_kernel") else "liger-kernel is not installed"


def apply_liger(model: nn.Module, fused_loss: bool) -> Callable[[], AbstractContextManager[Any]]:
    """Returns the context in which to run the model.

    Liger replaces names in transformers' module, which the other candidates must not see.
    """
    home = vars(sys.modules[type(model).__module__])
    apply, stock = importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama, dict(home)
    try:
        apply(model=model, fused_linear_cross_entropy=fused_loss)
        ligers = {name: x for name, x in home.items() if x is not stock.get(name)}
    finally:
        home.update(stock)
    return lambda: all_swapped((home, *entry) for entry in ligers.items())


def with_checkpointing(model: Any) -> Any:
    """transformers 5.17 has only the older name."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable()
    return model


def compile_layers(model: Any) -> Any:
    for layer in model.get_decoder().layers:
        layer.compile(fullgraph=True)
    return model


def _by_document(module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, scaling: float, **batch: Any) -> Any:
    """PyTorch's flash kernel for variable lengths. A CPU has none, and calls its flash kernel for each document."""
    if q.is_cpu:
        parts = zip(*(x.split(batch["lengths"], 2) for x in (q, k, v)), strict=True)
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, scale=scaling, enable_gqa=True)
        return torch.cat([attend(*part).transpose(1, 2) for part in parts], 1), None
    edges, longest, groups = batch["cu_seq_lens_q"], batch["max_length_q"], dict[str, Any](enable_gqa=True)
    if torch.__version__ < "2.12":  # it takes no groups of heads
        k, v, groups = *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)), {}
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    out: Any = varlen_attn(q, k, v, edges, edges, longest, longest, scale=scaling, window_size=(-1, 0), **groups)
    return out[None], None


def with_flash_attention(model: Any, device: torch.device) -> Any:
    """The model for a `padding_free` batch: flash-attn where it is installed, and else PyTorch's kernel."""
    if device.type == "cuda" and importlib.util.find_spec("flash_attn"):
        model.set_attn_implementation("flash_attention_2")
    else:
        AttentionInterface.register(_BY_DOCUMENT, _by_document)
        private.name_attention(model.config, _BY_DOCUMENT)
    return model


def padding_free(ids: Tensor, labels: Tensor, real: Tensor) -> dict[str, Any]:
    """A padded batch as transformers' `DataCollatorWithFlattening` gives it."""
    positions, lengths = (real.cumsum(1) - 1)[real][None], real.sum(1).tolist()
    edges = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=ids.device)
    batch: dict[str, Any] = {
        "input_ids": ids[real][None],
        "labels": labels[real][None].masked_fill(positions == 0, -100),
    }
    batch |= {"position_ids": positions, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
    batch |= {"lengths": lengths} if ids.is_cpu else {}
    return batch | {"max_length_q": max(lengths), "max_length_k": max(lengths)}
