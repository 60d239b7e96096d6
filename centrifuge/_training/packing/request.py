"""A call of the backbone, as it is known before the first layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from centrifuge._training.ops.visibility import Visibility
from centrifuge._training.packing.arguments import Unsupported, tensors_in
from centrifuge._training.packing.documents import Boundaries

# These describe the batch's documents and labels. A layer that treats rows alone has no use for them.
UNREAD = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "shift_labels"


@dataclass(frozen=True)
class Request:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # for a pass on packed rows, which keeps no KV cache
    stock_kwargs: dict[str, Any]  # as the caller gave them
    shape: tuple[int, ...] | None = None  # of the tokens: [batch, seq]
    boundaries: Boundaries = field(default_factory=Boundaries)
    read_masks: Mapping[int, Visibility] = field(default_factory=dict)  # the caller's own, by their ids
    returns_hidden_states: bool = False
    returns_unmasked_side_outputs: bool = False  # such as router logits, which a loss may read on padding too
    has_frozen_encoder: bool = False  # so arguments that are not by token reach the layers with no gradient
    has_prefix_cache: bool = False
    unsupported: Unsupported | None = None  # why only the stock model can take it

    def named_arguments(self) -> dict[str, Any]:
        return {f"argument {i}": x for i, x in enumerate(self.args)} | self.kwargs


def shape_of_tokens(*candidates: object) -> tuple[int, ...] | None:
    """[batch, seq], from the first tensor among the candidates."""
    tensors = tensors_in(candidates)
    return tuple(tensors[0].shape[:2]) if tensors else None
