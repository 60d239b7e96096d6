"""TRL's trainers run their own head, and build their loss from its per-token outputs."""

from typing import Any

from torch import Tensor

from centrifuge._training.packing.packer import Packer
from centrifuge._training.step import Step

_DIFFERENTIABLE = ("log_probs", "entropy", "score_log_probs")


class HeadRows:
    """TRL's head is given one sequence: the labelled rows, and only one of the copies that have the same label."""

    def __init__(self, labelled: Tensor, length: int, targets: Tensor | None) -> None:
        self.labelled = labelled
        self.length = length
        self.targets = targets  # which the head will read, if they are all that it reads of a row
        self.repeats: Tensor | None = None

    @classmethod
    def of(cls, kwargs: dict[str, Any], targets: Tensor) -> "HeadRows | None":
        """Changes the model's `kwargs` to match."""
        labelled = targets != -100
        shift = int(kwargs.get("shift_labels") is None)
        if targets.dim() != 2 or not labelled.any():
            return None
        length = targets.shape[1] - shift
        kwargs["shift_labels"] = targets[labelled][None]
        others = [name for name in ("support_ids", "score_ids") if kwargs.get(name) is not None]
        for name in others:
            kwargs[name] = kwargs[name][:, shift:][labelled[:, :length]][None]
        return cls(labelled, length, None if others else kwargs["shift_labels"])

    def gathered(self, hidden: Tensor, packer: Packer | None) -> Tensor:
        if packer is None or not packer.knows(hidden):
            return hidden[self.labelled.to(hidden.device)][None]
        packing = packer.packing.on(self.labelled.device)
        rows = packing.source[self.labelled]
        if packing.copies and self.targets is not None:
            pairs, self.repeats = (self.targets[0] * packing.count + rows).unique(return_inverse=True)
            rows = pairs % packing.count
            self.targets.data = pairs[None] // packing.count
        return packer.rows_of(hidden, packer.packing).index_select(1, rows.to(hidden.device))

    def restore(self, output: Any, items: Tensor | int | None) -> None:
        """Puts each per-token field back in the batch's shape. After an error there is no output."""
        if output is None:
            return
        once = output.log_probs
        for name, x in list(output.items()):
            if isinstance(x, Tensor) and x.dim() >= 2:
                mask = self.labelled[:, : self.length].to(x.device)
                x = x[0]
                x = x if self.repeats is None else x[self.repeats.to(x.device)]
                output[name] = x.new_zeros(*mask.shape, *x.shape[1:]).index_put((mask,), x)
        if self.repeats is not None:  # the loss may hold a balancing term too
            counts = (once.shape[1], len(self.repeats)) if items is None else (items, items)
            output.loss = output.loss + once.sum() / counts[0] - output.log_probs.sum() / counts[1]


def has_log_probs(output: Any) -> bool:
    return all(isinstance(getattr(output, name, None), Tensor) for name in ("log_probs", "label_mask"))


def hand_to_step(output: Any, step: Step, items: Tensor | int | None) -> None:
    """Rewires the output in place. Under filtering, any loss on it then has gradient on the chosen rows alone."""
    before = {name: x for name in _DIFFERENTIABLE if (x := getattr(output, name, None)) is not None and x.requires_grad}
    if "log_probs" not in before:
        return
    after = step.for_own_loss(output.label_mask, getattr(output, "entropy", None), list(before.values()))
    for name, x in zip(before, after, strict=True):
        setattr(output, name, x)
    if output.loss is not None and step.filters:
        # The loss may hold a balancing term too, so only its mean of log-probabilities is swapped.
        items = output.label_mask.sum().clamp(min=1) if items is None else items
        output.loss = output.loss + (before["log_probs"].sum() - after[0].sum()) / items
