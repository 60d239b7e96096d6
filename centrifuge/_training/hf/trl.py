"""TRL's trainers run their own head, and build their loss from its per-token outputs."""

from typing import Any

from torch import Tensor

from centrifuge._training.selection.loss import thinned
from centrifuge._training.selection.step import Step

_DIFFERENTIABLE = ("log_probs", "entropy", "score_log_probs")


class HeadRows:
    """On a CPU, TRL's head computes every row. So it is given the labelled ones alone, as one sequence."""

    def __init__(self, labelled: Tensor, length: int) -> None:
        self.labelled, self.length = labelled, length

    @classmethod
    def of(cls, kwargs: dict[str, Any], targets: Tensor) -> "HeadRows | None":
        """Changes the model's `kwargs` to match."""
        labelled, shift = targets != -100, int(kwargs.get("shift_labels") is None)
        if targets.is_cuda or targets.dim() != 2 or not labelled.any():
            return None
        length = targets.shape[1] - shift
        kwargs["shift_labels"] = targets[labelled][None]
        for name in ("support_ids", "score_ids"):
            if kwargs.get(name) is not None:
                kwargs[name] = kwargs[name][:, shift:][labelled[:, :length]][None]
        return cls(labelled, length)

    def gathered(self, hidden: Tensor) -> Tensor:
        return hidden[self.labelled][None]

    def restore(self, output: Any) -> None:
        """Puts each per-token field back in the batch's shape. After an error there is no output."""
        mask = self.labelled[:, : self.length]
        for name, x in list((output or {}).items()):
            if isinstance(x, Tensor) and x.dim() >= 2:
                output[name] = x.new_zeros(*mask.shape, *x.shape[2:]).index_put((mask,), x[0])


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
