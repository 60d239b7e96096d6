"""Joins the `Trainer` of a patched model: reads its progress, adds to its logs, and compacts its batches."""

import copy
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime import private
from centrifuge._runtime.imports import import_after
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.filtering.choice import Batch
from centrifuge._training.filtering.graph import steps_behind
from centrifuge._training.filtering.loss import thin_at_logits
from centrifuge._training.model import stacks
from centrifuge._training.model.choosing import new_patch
from centrifuge._training.model.state import Patch
from centrifuge._training.settings import Settings
from centrifuge._training.trainers import record, sampling
from centrifuge._training.trainers.steps import Steps


class _Joined(TrainerCallback):
    """Logs where this process's rows went, records the run's settings, and undoes what `join` did to the trainer."""

    def __init__(self, patch: Patch) -> None:
        self.patch, self.history, self.undo = patch, patch.history, list[Callable[[], object]]()
        self.logged = self.start = copy.copy(patch.history)
        self.steps: Steps | None = None  # while it trains
        self.was_exact = True  # up to the checkpoint that it resumed from

    @property
    def is_exact(self) -> bool:
        return self.was_exact and record.is_exact(self.patch)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        now, before = self.history, self.logged
        if now.real > before.real and ("loss" in logs or "train_loss" in logs):
            for each in (logs, state.log_history[-1]):
                each.update(
                    now.shares_since(before.rows), kept_share=(now.kept - before.kept) / (now.real - before.real)
                )
            self.logged = copy.copy(now)

    def _record(self, args: Any, folder: Path) -> None:
        if args.should_save and self.steps is not None and folder.is_dir():
            record.write(folder, self.patch.settings, self.is_exact)

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._record(args, _checkpoint(args, state))
        self._record(args, Path(args.output_dir))

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._record(args, Path(args.output_dir))
        if self.patch.reports and self.steps is not None and state.is_world_process_zero:
            lines = record.summary(self.patch, self.start.rows, self.was_exact, args.world_size)
            lines += ["No step had a gradient to verify."] * self.patch.verifies
            print("".join(f"centrifuge: {line}\n" for line in lines), end="", file=sys.stderr, flush=True)
        self.steps = None
        while self.undo:
            self.undo.pop()()


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"


def _was_exact(trainer: Any) -> bool:
    if not trainer.state.global_step:
        return True
    given = private.resumed_from()
    earlier = record.read(_checkpoint(trainer.args, trainer.state) if given is None else Path(given))
    return earlier is None or earlier["exact"]


def _compact_reference(trainer: Any, joined: _Joined, settings: Settings) -> None:
    """TRL's reference model, for as long as the run lasts."""
    reference = getattr(trainer, "ref_model", None)
    if isinstance(reference, nn.Module) and patch_of(reference, TRAINING) is None:
        options = {"backend": settings.backend, "whole_step": settings.whole_step}
        try:
            stacks.check_parameters(reference, filters=False)
            state = new_patch(reference, Settings.of(0, None, None, **options), None)
            state.join, state.history.warnings = join, joined.history.warnings
            joined.undo.append(state.remove)
        except (NotImplementedError, TypeError) as error:
            joined.history.warn_once(f"Centrifuge computes every row of the reference model: {error}")


def _thinning(loss: Callable[..., Tensor], is_causal: bool) -> Callable[..., Tensor]:
    if getattr(loss, "__module__", None) == __name__:  # by an earlier patch, outside a run
        return loss

    @functools.wraps(loss, assigned=(), updated=())
    def thinned(output: Any, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
        logits = output.get("logits") if isinstance(output, dict) else output[0]
        if isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.requires_grad and logits.dim() == 3:
            for step in steps_behind(logits):
                targets = F.pad(labels[:, 1:], (0, 1), value=-100) if is_causal else labels
                thin_at_logits(step, logits, targets)
        return loss(output, labels, *args, **kwargs)

    return thinned


def _thin_own_loss(trainer: Any) -> ExitStack:
    """Thins a trainer's label smoother and `compute_loss_func`.

    With either, it keeps the labels from the model, and looks them up after the forward pass.
    """
    losses = {name: getattr(trainer, name, None) for name in ("label_smoother", "compute_loss_func")}
    is_causal = patch_of(trainer.model, TRAINING).model.can_generate()
    return all_swapped((vars(trainer), name, _thinning(loss, is_causal)) for name, loss in losses.items() if loss)


def _callback_of(trainer: Any, patch: Patch) -> _Joined | None:
    return next((x for x in trainer.callback_handler.callbacks if isinstance(x, _Joined) and x.patch is patch), None)


def joined(trainer: Any, patch: Patch) -> _Joined:
    """Joins the trainer for as long as its run lasts."""
    if (callback := _callback_of(trainer, patch)) is None:
        callback = _Joined(patch)
        handler = trainer.callback_handler
        handler.callbacks = [callback, *handler.callbacks]  # before those that report the logs
    if callback.steps is None:
        stacks.check_trainer(trainer)
        callback.was_exact, callback.start = _was_exact(trainer), copy.copy(patch.history)
        callback.steps = Steps(trainer)
        callback.undo.append(callback.steps.remove)
        callback.undo.append(_thin_own_loss(trainer).close)
        if patch.settings.compact is not False:
            _compact_reference(trainer, callback, patch.settings)
            sampling.suggest(trainer, patch.history)
    return callback


def joined_to(trainer: Any, patch: Patch) -> Steps:
    steps = joined(trainer, patch).steps
    assert steps is not None
    return steps


def leave(trainer: Any, patch: Patch, has_trained: bool) -> None:
    """Makes the trainer and its model the stock ones. If the patch `has_trained`, checkpoints still get its record."""
    if (callback := _callback_of(trainer, patch)) is not None:
        while callback.undo:
            callback.undo.pop()()
        if not has_trained:
            handler = trainer.callback_handler
            handler.callbacks = [x for x in handler.callbacks if x is not callback]
    patch.remove()


def join(trainer: Any, patch: Patch, batch: Batch) -> tuple[int, int]:
    """Joins the trainer before each training pass. Returns the optimizer steps done, and the run's number of them."""
    joined_to(trainer, patch)
    if batch.keep is None and "keep" in (getattr(trainer.train_dataset, "column_names", None) or ()):
        patch.history.warn_once(
            "Centrifuge got no keep in this batch, though the data set has such a column. To use it, set "
            "remove_unused_columns=False, with a collator that passes it on."
        )
    return trainer.state.global_step, trainer.state.max_steps


import_after("peft", "centrifuge._training.model.older_peft")
import_after("transformers.trainer", "centrifuge._training.trainers.fetching")
