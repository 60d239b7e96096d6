"""Where a batch's packed documents begin. That depends on the attention that the model was loaded with.

- A masked attention, such as SDPA, starts one wherever `position_ids` do not rise by one. transformers puts that into
  its mask, unless the model makes a KV cache. There we start one only where the positions start again.
- Flash attention reads `cu_seq_lens_q`, or else looks for the least position in a batch of one sequence. With padding
  it reads neither.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._hf.interface import stock_name


class Boundaries(NamedTuple):
    """What the mask does not say."""

    places: Tensor | None = None  # in the flattened batch, as `cu_seq_lens_q`
    reads_cu_seq_lens: bool = True


def _restarts(positions: Tensor, batch: int) -> Tensor | None:
    starts = (positions == positions.amin(1, keepdim=True)).expand(batch, -1)[:, 1:]
    return F.pad(starts, (1, 0), value=True).flatten().nonzero()[:, 0] if starts.any() else None


def settle_documents(
    kwargs: dict[str, Any], args: tuple[Any, ...], config: Any, would_cache: bool
) -> tuple[dict[str, Any], Boundaries]:
    """Takes a backbone's arguments. Where the mask's rule is not the one to follow, a mask of ones turns it off."""
    is_flash = "flash" in stock_name(config)
    mask = kwargs.get("attention_mask")
    positions = kwargs.get("position_ids")
    if mask is not None and not (is_flash and isinstance(mask, Tensor) and mask.dim() == 2 and mask.all()):
        return kwargs, Boundaries(reads_cu_seq_lens=not is_flash)
    if not isinstance(positions, Tensor) or not positions.numel() or not (is_flash or would_cache):
        return kwargs, Boundaries()
    positions = positions[0] if positions.dim() == 3 else positions  # with several axes, the text's comes first
    tokens = next(x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
    kwargs = kwargs | {"attention_mask": tokens.new_ones(tokens.shape[:2], dtype=torch.bool)}
    if is_flash and (len(tokens) > 1 or kwargs.get("cu_seq_lens_q") is not None):
        return kwargs, Boundaries()
    return kwargs, Boundaries(_restarts(positions, len(tokens)))
