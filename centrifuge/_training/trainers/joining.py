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
from tqdm import tqdm
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime import active_trainer, private
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.filtering.graph import steps_behind
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.layers import parallelism
from centrifuge._training.model.state import Patch
from centrifuge._training.step import Batch
from centrifuge._training.trainers import others, record, sampling
from centrifuge._training.trainers.steps import Steps


class _Joined(TrainerCallback):
    """Logs where this process's rows went, records the run's settings, and undoes what `joined` did to the trainer."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.history = patch.history
        self.undo: list[Callable[[], object]] = []
        self.logged = self.start = copy.copy(patch.history)
        self.steps: Steps | None = None  # while it trains
        self.was_exact = True  # up to the checkpoint that it resumed from

    @property
    def is_exact(self) -> bool:
        return self.was_exact and record.is_exact(self.patch)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        now = self.history
        before = self.logged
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
            lines += ["No step had a gradient to verify: each was zero or overflowed."] * self.patch.verifies
            tqdm.write("".join(f"centrifuge: {line}\n" for line in lines), sys.stderr, end="")
        self.steps = None
        while self.undo:
            self.undo.pop()()


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"


def _was_exact(trainer: Any) -> bool:
    if not trainer.state.global_step:
        return True
    active = active_trainer.current()
    given = None if active is None else active.resumed_from
    earlier = record.read(Path(given) if isinstance(given, str | Path) else _checkpoint(trainer.args, trainer.state))
    return earlier is None or earlier["exact"]


def _thin(output: Any, labels: Any, is_causal: bool) -> None:
    logits = output.get("logits") if isinstance(output, dict) else output[0]
    if isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.requires_grad and logits.dim() == 3:
        targets = F.pad(labels[:, 1:], (0, 1), value=-100) if is_causal else labels
        for step in steps_behind(logits):
            step.thin_at_logits(logits, targets)


def _thinning(loss: Callable[..., Tensor], model: nn.Module) -> Callable[..., Tensor]:
    if getattr(loss, "__module__", None) == __name__:  # by an earlier patch, outside a run
        return loss

    @functools.wraps(loss, assigned=(), updated=())
    def thinned(output: Any, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
        patch = patch_of(model, TRAINING)
        if patch is not None and isinstance(patch.latest.newest(), FilteredStep):
            _thin(output, labels, is_causal=patch.model.can_generate())
        return loss(output, labels, *args, **kwargs)

    return thinned


def _thin_own_loss(trainer: Any) -> ExitStack:
    """Thins a trainer's label smoother and `compute_loss_func`.

    With either, it keeps the labels from the model, and looks them up after the forward pass.
    """
    losses = {name: getattr(trainer, name, None) for name in ("label_smoother", "compute_loss_func")}
    return all_swapped((vars(trainer), name, _thinning(loss, trainer.model)) for name, loss in losses.items() if loss)


def _callback_of(trainer: Any, patch: Patch) -> _Joined | None:
    return next((x for x in trainer.callback_handler.callbacks if isinstance(x, _Joined) and x.patch is patch), None)


def joined(trainer: Any, patch: Patch) -> _Joined:
    """Joins the trainer for as long as its run lasts."""
    if (callback := _callback_of(trainer, patch)) is None:
        callback = _Joined(patch)
        handler = trainer.callback_handler
        handler.callbacks = [callback, *handler.callbacks]  # before those that report the logs
    if callback.steps is None:
        parallelism.check_trainer(trainer)
        callback.was_exact = _was_exact(trainer)
        callback.start = copy.copy(patch.history)
        callback.steps = Steps(trainer)
        callback.undo.append(callback.steps.remove)
        callback.undo.append(_thin_own_loss(trainer).close)
        if patch.settings.compact is not False:
            callback.undo.append(others.patched(trainer, patch.settings, patch.history).close)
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


def join_trainer(patch: Patch, batch: Batch) -> tuple[int, int] | None:
    """Before each training pass, joins the trainer that runs it. Returns the optimizer steps done, and all of them."""
    active = active_trainer.current()
    if active is None or not isinstance(active.trainer.model, nn.Module):
        return None
    trainer = active.trainer
    if not any(module is patch.model for module in private.modules_of(trainer.model)):
        return None
    joined_to(trainer, patch)
    if batch.keep is None and "keep" in (getattr(trainer.train_dataset, "column_names", None) or ()):
        patch.history.warn_once(
            "Centrifuge got no keep in this batch, though the data set has such a column. To use it, set "
            "remove_unused_columns=False, with a collator that passes it on."
        )
    return trainer.state.global_step, trainer.state.max_steps
