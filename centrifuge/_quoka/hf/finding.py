"""Runs a transformers backbone on the prompt that shows its far-looking heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from centrifuge._hf.interface import engaged, stock_attention, stock_mask_for, unknown_tensors
from centrifuge._hf.masks import DeferredMask
from centrifuge._quoka import heads
from centrifuge._quoka.hf.call import Numbering, is_local, softmax_of, unsupported
from centrifuge._runtime.rollback import Rollback
from centrifuge._runtime.swapping import all_swapped


def _visible(mask: object, q: Tensor, k: Tensor) -> Tensor:
    if isinstance(mask, DeferredMask):
        mask = sdpa_mask(**mask.arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    if isinstance(mask, Tensor):
        return (mask if mask.dtype == torch.bool else mask == 0)[0]
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()


def _window(module: Any, mask: object, options: dict[str, Any]) -> int | None:
    """Of a local layer. Its mask counts tokens, and the prompt's positions jump."""
    in_mask = mask.arguments.get("local_size") if isinstance(mask, DeferredMask) else None
    return options.get("sliding_window") or in_mask or getattr(module.config, "sliding_window", None)


@torch.no_grad()
def find(backbone: Any, forward: Callable[..., Any]) -> heads.Heads:
    table = backbone.get_input_embeddings().weight
    prompt = heads.make_prompt(len(table), heads.context_of(backbone.config))
    numbering = Numbering()
    reach: dict[int, Tensor] = {}

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> Any:
        if reason := unknown_tensors(options, set()):
            raise unsupported(reason)
        layer = numbering(module)
        if not q.shape[2] == k.shape[2] == len(prompt.ids):  # such a layer is never sparse
            return stock_attention(module, q, k, v, stock_mask_for(mask), **options)
        local = is_local(module, mask, options, k.shape[2])
        window = _window(module, mask, options) if local else None
        visible = _visible(mask, q, k) & prompt.visible(window).to(q.device)
        out, found = heads.attend(prompt, q[0], k[0], v[0], visible, softmax_of(q, options))
        if not local:
            reach[layer] = found
        return out.transpose(0, 1)[None].contiguous(), None

    modules = list(backbone.modules())
    device = "cpu" if table.is_meta else table.device
    ids, positions = (x[None].to(device) for x in (prompt.ids, prompt.positions))
    with (
        Rollback(modules, in_place=False),  # a recurrence may store its state
        engaged(backbone.config, attention, unsupported),
        all_swapped((vars(m), "training", False) for m in modules),
    ):
        # Without a mask, transformers takes each jump in the positions for the start of another document.
        forward(input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids), use_cache=False)
    return heads.choose(reach)
