"""Per-token losses of a model that does not train."""

from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.packing.loss import Logits, token_losses

_LAYOUT = ("attention_mask", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@torch.no_grad()
def losses(model: nn.Module, ids: Tensor | None, targets: Tensor, inputs: dict[str, Any], backend: str) -> Tensor:
    """[batch, seq], in eval mode. `inputs` are the keywords of the model that trains."""
    if ids is None:
        raise ValueError("A reference model needs input_ids. With inputs_embeds or prompt tuning, pass reference_loss.")
    device = next(model.parameters()).device
    if device.type != ids.device.type:
        raise ValueError(
            f"The reference model is on {device} and the batch on {ids.device}; call reference.to(device)."
        )
    layout = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items() if name in _LAYOUT}
    with all_swapped((vars(module), "training", False) for module in model.modules() if module.training):
        logits = model(input_ids=ids.to(device), use_cache=False, **layout).logits
    ignore = inputs.get("ignore_index", -100)
    return token_losses(Logits(logits), targets.to(logits.device), ignore, backend)[0]
