"""Runs a transformers backbone on the prompt that shows its far-looking heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from centrifuge._hf.interface import engaged, unknown_tensors
from centrifuge._hf.masks import Deferred
from centrifuge._quoka import heads
from centrifuge._quoka.hf.call import Numbering, is_local, softmax_of, unsupported
from centrifuge._runtime.snapshot import Snapshot
from centrifuge._runtime.swapping import all_swapped


def _visible(mask: object, q: Tensor, k: Tensor) -> Tensor:
    if isinstance(mask, Deferred):
        mask = sdpa_mask(**mask.arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    if isinstance(mask, Tensor):
        return (mask if mask.dtype == torch.bool else mask == 0)[0]
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])


@torch.no_grad()
def find(backbone: Any, forward: Callable[..., Any]) -> heads.Heads:
    config, reach, numbering = backbone.config, {}, Numbering()

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> Any:
        if reason := unknown_tensors(options, set()):
            raise unsupported(reason)
        layer = numbering(module)
        out, found = heads.attend(q[0], k[0], v[0], _visible(mask, q, k), softmax_of(q, options))
        if not is_local(module, mask, options, k.shape[2]):
            reach[layer] = found
        return out.transpose(0, 1)[None].contiguous(), None

    modules, table = list(backbone.modules()), backbone.get_input_embeddings().weight
    longest = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    ids = heads.prompt(len(table), longest)
    with (
        Snapshot(modules, in_place=False),  # a recurrence may store its state
        engaged(config, attention, unsupported),
        all_swapped((vars(m), "training", False) for m in modules),
    ):
        forward(input_ids=ids[None].to("cpu" if table.is_meta else table.device), use_cache=False)
    return heads.choose(reach)
