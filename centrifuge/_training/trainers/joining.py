"""Joins the `Trainer` of a patched model: reads its progress, adds to its logs, and compacts its batches."""

import copy
import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import TrainerCallback

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime.imports import import_after
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.filtering.choice import Batch
from centrifuge._training.filtering.graph import steps_behind
from centrifuge._training.filtering.loss import thin_at_logits
from centrifuge._training.history import FATES, History
from centrifuge._training.model import stacks
from centrifuge._training.model.choosing import new_patch
from centrifuge._training.settings import Settings
from centrifuge._training.trainers import sampling
from centrifuge._training.trainers.steps import Steps


class _Joined(TrainerCallback):
    """Logs where this process's rows went since the last training log, and undoes what `join` did to the trainer."""

    def __init__(self, history: History) -> None:
        self.history, self.logged, self.undo = history, copy.copy(history), list[Callable[[], object]]()
        self.is_training = False
        self.steps: Steps | None = None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        now, before = self.history, self.logged
        if now.real > before.real and ("loss" in logs or "train_loss" in logs):
            rows = list(map(operator.sub, now.rows, before.rows))
            shares = {f"rows/{name}": count / sum(rows) for name, count in zip(FATES, rows, strict=True)}
            for record in (logs, state.log_history[-1]):
                record.update(shares, kept_share=(now.kept - before.kept) / (now.real - before.real))
            self.logged = copy.copy(now)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.is_training, self.steps = False, None
        while self.undo:
            self.undo.pop()()


def _compact_reference(trainer: Any, joined: _Joined, settings: Settings) -> None:
    """TRL's reference model, for as long as the run lasts."""
    reference = getattr(trainer, "ref_model", None)
    if isinstance(reference, nn.Module) and patch_of(reference, TRAINING) is None:
        options = {"backend": settings.backend, "whole_step": settings.whole_step}
        try:
            stacks.check_parameters(reference, filters=False)
            state = new_patch(reference, Settings.of(0, None, None, **options), None)
            state.join = join
            joined.undo.append(state.remove)
        except (NotImplementedError, TypeError) as error:
            joined.history.warn_once(f"Centrifuge computes every row of the reference model: {error}")


def _thinning(loss: Callable[..., Tensor], is_causal: bool) -> Callable[..., Tensor]:
    if getattr(loss, "__module__", None) == __name__:  # by an earlier patch, outside a run
        return loss

    def thinned(output: Any, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
        logits = output.get("logits") if isinstance(output, dict) else output[0]
        if isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.requires_grad and logits.dim() == 3:
            for step in steps_behind(logits):
                targets = F.pad(labels[:, 1:], (0, 1), value=-100) if is_causal else labels
                thin_at_logits(step, logits, targets)
        return loss(output, labels, *args, **kwargs)

    return thinned


def _thin_own_loss(trainer: Any) -> ExitStack:
    """With either of these, a trainer keeps the labels from the model. It looks them up after the forward pass."""
    losses = {name: getattr(trainer, name, None) for name in ("label_smoother", "compute_loss_func")}
    is_causal = patch_of(trainer.model, TRAINING).model.can_generate()
    return all_swapped((vars(trainer), name, _thinning(loss, is_causal)) for name, loss in losses.items() if loss)


def joined_to(trainer: Any, history: History, settings: Settings) -> _Joined:
    """For as long as its run lasts."""
    callbacks = trainer.callback_handler.callbacks
    joined = next((x for x in callbacks if isinstance(x, _Joined) and x.history is history), None)
    if joined is None:
        callbacks.insert(0, joined := _Joined(history))  # before those that report the logs
    if not joined.is_training:
        joined.is_training = True
        joined.undo.append(_thin_own_loss(trainer).close)
        if settings.compact is not False:
            _compact_reference(trainer, joined, settings)
            joined.steps = Steps(trainer)
            joined.undo.append(joined.steps.remove)
            sampling.suggest(trainer, history)
    return joined


def join(trainer: Any, history: History, batch: Batch, settings: Settings) -> tuple[int, int]:
    """Before each training pass. Returns the optimizer steps done, and the run's number of them."""
    joined_to(trainer, history, settings)
    if batch.keep is None and "keep" in (getattr(trainer.train_dataset, "column_names", None) or ()):
        history.warn_once(
            "Centrifuge got no keep in this batch, though the data set has such a column. To use it, set "
            "remove_unused_columns=False, with a collator that passes it on."
        )
    return trainer.state.global_step, trainer.state.max_steps


import_after("transformers.trainer", "centrifuge._training.trainers.fetching")
