"""What the first layer's input was computed from. Rows are copies only if all of that is equal.

Equal values are not enough: two tokens may have one embedding, and each needs its own gradient.
"""

from typing import NamedTuple

from torch import Tensor

from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.mask_reader import is_square
from centrifuge._training.packing.request import UNREAD, Request

_TOKENS = "argument 0", "input_ids", "inputs_embeds"
OWN_POSITIONS = "the positions that the model counts itself"

EMBEDDINGS = "the embeddings"
LEFT_PADDING = "left padding puts equal prompts at different positions. Pass position_ids that count real tokens"


class ModelInputs(NamedTuple):
    by_token: dict[str, Tensor]  # each is [batch or 1, seq, ...], and the first is the tokens
    obstacle: str | None  # why the gradients of copies must stay apart


def _not_by_token(name: str) -> str:
    if name.startswith(("pixel_values", "image_", "video_")):
        return (
            "prompts with images are not shared while the vision tower trains. "
            "Freeze it and the projector to share them"
        )
    return (
        f"the input {name} has no entry for each token, and may reach a module that trains. "
        "Freeze the modules that read it, or leave it out"
    )


def why_apart(name: str) -> str:
    """Why equal tokens are no copies, if they differ in the input of this name."""
    if name == OWN_POSITIONS:
        return LEFT_PADDING
    if name == EMBEDDINGS:
        return "equal tokens have different embeddings. Turn off the embeddings' dropout, NEFTune and any hook on them"
    return f"their tokens are equal, but they differ in {name}. Make that equal too, to share them"


def model_inputs(request: Request, layout: Layout) -> ModelInputs:
    batch, seq = layout.shape
    named = request.named_arguments()
    by_token: dict[str, Tensor] = {}
    obstacle = None
    for name in sorted(named, key=lambda name: name not in _TOKENS):
        if name in UNREAD and not (name == "seq_idx" and layout.mixes):
            continue
        for x in tensors_in(named[name]):
            if x.requires_grad:
                obstacle = f"{name} needs a gradient for each copy, as under prompt tuning"
            if x.dim() > 1 and x.shape[1] == seq and len(x) in (1, batch):
                by_token[f"more of {name}" if name in by_token else name] = x
            elif x.dim() == 3 and x.shape[1:] == (batch, seq):
                by_token[name] = x.permute(1, 2, 0)
            elif x.dim() and not is_square(x, seq) and not request.has_frozen_encoder:
                obstacle = _not_by_token(name)
    if request.kwargs.get("position_ids") is None:
        by_token[OWN_POSITIONS] = layout.positions(layout.device)[:1]
    elif request.stock_kwargs.get("position_ids") is None:  # they are ours, from the first real token
        by_token[OWN_POSITIONS] = by_token.pop("position_ids")
    return ModelInputs(by_token, obstacle)


def first_not_by_token(request: Request, seq: int) -> str | None:
    """The name of an argument that has no entry for each token, such as an image."""
    for name, given in request.named_arguments().items():
        if name not in UNREAD and any(x.dim() and x.shape[-1] != seq for x in tensors_in(given)):
            return name
    return None
