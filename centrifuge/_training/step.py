"""One forward pass with its backward: what the caller passed for it, where its rows lie, and what it computed."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime.transfers import Numbers
from centrifuge._training.history import History
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.loss import Labels, Logits, token_losses
from centrifuge._training.packing.rows import Packing
from centrifuge._training.settings import Settings

# So many logits are worth keeping for each layer and hidden unit. A layer saves over twenty numbers for each.
_LOGITS_PER_UNIT = 4


class Targets(NamedTuple):
    """The labels that the model's own loss is expected to get."""

    values: Tensor  # [batch, seq], already shifted
    ignore: int
    source: Hashable  # tells whether the loss did get those


@dataclass
class Batch:
    """What the caller passed beside the tokens, for the loss and the filter. Each is [batch, seq]."""

    keep: Tensor | None = None
    reference_loss: Tensor | None = None
    labelled: Tensor | None = None  # `scored` again if the model's own loss will be computed; else None
    scored: Tensor | None = None  # the rows with a label, whoever computes the loss
    targets: Targets | None = None
    columns: Tensor | None = None  # the positions that have logits, if not all
    masks_side_losses: bool = False  # as TRL does its balancing loss
    has_idle_rows: bool = False  # enough of its step's rows will get no gradient, as a trainer knows beforehand


class Report(NamedTuple):
    """What `last_step` shows."""

    keep: Tensor | None = None
    token_loss: Tensor | None = None
    weight: Tensor | None = None
    rows: dict[str, int] | None = None


def loss_divisor(items: Tensor | int | None, labelled: Tensor) -> Tensor:
    """`items`, or else the number of labels. It is 1 where that is 0, so that the loss is 0."""
    if items is None:
        items = labelled.sum()
    elif isinstance(items, Tensor):
        items = items.to(labelled.device)
    else:
        items = torch.full((), items, device=labelled.device)
    return items.masked_fill(items == 0, 1)


class Step:
    """One exact pass with its backward. Its gradient is plain autograd's, so it only notes what was computed."""

    filters = False

    def __init__(self, settings: Settings, history: History, batch: Batch, virtual_tokens: int = 0) -> None:
        self.settings = settings
        self.history = history
        self.batch = batch
        self.layout = Layout(settings.backend, virtual_tokens)
        self.uncheckpointed_layers = 0  # that keep their activations for the backward
        self._report = Report()
        self._labels: Labels | None = None

    def enter(self, hidden: Tensor) -> None:
        """Takes the batch's shape from the first layer's input."""
        layout = self.layout
        layout.shape = tuple(hidden.shape[:2])
        layout.device = hidden.device
        layout.packing = Packing(layout.shape, hidden.device)
        if self.batch.labelled is not None and self.batch.labelled.shape != layout.shape:
            self.batch.labelled = None  # the loss says what is wrong
        if self.batch.scored is not None and self.batch.scored.shape != layout.shape:
            self.batch.scored = None

    def end_forward(self) -> None:
        """Counts the rows by their fate."""
        layout = self.layout
        if not layout.shape:
            return
        keep = layout.real(layout.device)
        if self.batch.scored is not None:
            keep = keep | self.batch.scored.to(keep.device)
        packing = layout.packing
        present = packing.count + packing.copies
        cached = layout.reused_rows
        padding = layout.computed_padding
        fates = packing.skipped - padding, packing.copies, cached, 0, 0, packing.count - cached + padding
        self._report = Report(keep=keep, rows=self.history.count(present, present, fates))

    def report(self) -> Report:
        return self._report

    def named_rows(self) -> Tensor | None:
        """The rows that the caller has named since the forward pass, as the ones to carry gradient."""
        return None

    def count_labels(self) -> Numbers | None:
        """For a caller that is about to wait for the device. The loss then need not wait for the whole forward."""
        targets = self.batch.targets
        if targets is None or self.filters or targets.values.shape != self.layout.shape:
            return None
        self._labels = Labels(targets.values, targets.ignore, self.layout.packing)
        return self._labels.numbers

    def mean_loss(self, logits: Logits, targets: Tensor, items: Tensor | int | None, ignore: int) -> Tensor:
        """`targets` is [batch, seq], already shifted. `items` divides the sum; None is the number of labels."""
        keeps_logits = False
        group = None
        if logits.weight is not None:
            group = self.settings.sequence_parallel
            vocabulary, width = logits.weight.shape
            keeps_logits = vocabulary <= _LOGITS_PER_UNIT * self.uncheckpointed_layers * width
        loss, _ = token_losses(
            logits, targets, ignore, self.settings.backend, keeps=keeps_logits, labels=self._labels, group=group
        )
        labelled = (targets != ignore).to(loss.device)
        divisor = loss_divisor(items, labelled)
        self._report = self._report._replace(token_loss=loss.detach(), weight=labelled / divisor)
        return loss.sum() / divisor

    def on_all_rows(self, x: Tensor) -> Tensor:
        """[batch, seq], from a trainer's [batch, seq] or [batch, seq - 1]."""
        return F.pad(x, (0, self.layout.shape[1] - x.shape[1]))

    def for_own_loss(self, labelled: Tensor, entropy: Tensor | None, per_token: list[Tensor]) -> list[Tensor]:
        """What a trainer will build its own loss from. The first of `per_token` is the log-probabilities."""
        log_probs = per_token[0]
        token_loss = self.on_all_rows(-log_probs.detach().float().masked_fill(~labelled, 0))
        self._report = self._report._replace(token_loss=token_loss)
        log_probs.register_hook(self._note_weight)
        return per_token

    def _note_weight(self, gradient: Tensor) -> None:
        self._report = self._report._replace(weight=self.on_all_rows(-gradient.detach().float()))


def _copy(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.clone()


class StepView:
    """What the latest training step kept. Row t is the position that predicts token t + 1."""

    def __init__(self, step: Step) -> None:
        self._step = step

    @property
    def keep(self) -> Tensor | None:
        """[batch, seq] bool. If filtering follows a loss of your own, None until the backward has run."""
        return _copy(self._step.report().keep)

    @property
    def token_loss(self) -> Tensor | None:
        """[batch, seq] cross-entropy, detached, 0 where there is no label. None without labels."""
        return _copy(self._step.report().token_loss)

    @property
    def weight(self) -> Tensor | None:
        """[batch, seq]: the model's loss has the gradient of `(weight * token_loss).sum()`."""
        return _copy(self._step.report().weight)

    @property
    def rows(self) -> dict[str, int] | None:
        """The "padding", "shared", "cached", "no_gradient", "dropped" and "computed" ones.

        A filtered pass has them once its backward has run.
        """
        rows = self._step.report().rows
        return None if rows is None else dict(rows)
