"""TRL's trainers run their own head, and build their loss from its per-token outputs."""

from typing import Any

from torch import Tensor

from centrifuge._training.selection.loss import thinned
from centrifuge._training.selection.step import Step

_DIFFERENTIABLE = ("log_probs", "entropy", "score_log_probs")


def has_log_probs(output: Any) -> bool:
    return all(isinstance(getattr(output, name, None), Tensor) for name in ("log_probs", "label_mask"))


def thin(output: Any, step: Step, items: Tensor | int | None) -> None:
    """Rewires the output, in place, so that any loss on it has gradient on the chosen rows alone."""
    before = {name: x for name in _DIFFERENTIABLE if (x := getattr(output, name, None)) is not None and x.requires_grad}
    if "log_probs" not in before:
        return
    after = thinned(step, output.label_mask, getattr(output, "entropy", None), *before.values())
    for name, x in zip(before, after, strict=True):
        setattr(output, name, x)
    if output.loss is not None:
        # The loss may hold a balancing term too, so only its mean of log-probabilities is swapped.
        items = output.label_mask.sum().clamp(min=1) if items is None else items
        output.loss = output.loss + (before["log_probs"].sum() - after[0].sum()) / items
