"""Importing this gives every later `Trainer` the callback of `centrifuge run`."""

import contextlib
import dataclasses
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback
from transformers.trainer import Trainer
from transformers.trainer_callback import CallbackHandler

from centrifuge._runtime import active_trainer, private
from centrifuge.cli._run.command import SETTINGS

_settings = json.loads(os.environ[SETTINGS])
_trained, _groups = Path(_settings.pop("trained")), _settings.pop("group_by_prefix")
_verifies = _settings.pop("verify")


def _say(state: Any, message: str) -> None:
    if state.is_world_process_zero:
        tqdm.write(f"centrifuge run: {message}", sys.stderr)  # which keeps it off the progress bar's line


def _say_left_alone(state: Any, model: Any, cause: Exception) -> None:
    reason = " ".join(str(cause).split()).removesuffix(".") or type(cause).__name__
    _say(state, f"{type(model).__name__} trains without Centrifuge, which cannot help here. The cause: {reason}.")


def _use_own_patch(found: Any) -> None:
    if _settings["check_recomputation"]:
        found.configure(dataclasses.replace(found.settings, check_recomputation=True))


def _new_patch(model: Any, state: Any) -> Any:
    """It gives way to the stock model wherever it would end the job."""
    from centrifuge import patch
    from centrifuge._hf.wrapper import TRAINING, patch_of
    from centrifuge._training.trainers import joining
    from centrifuge._training.trainers.giving_way import GivingWay

    found = patch_of(patch(model, **_settings), TRAINING)
    if (active := active_trainer.current()) is not None:
        trainer = active.trainer
        try:
            GivingWay(trainer, found, functools.partial(_say_left_alone, state, model))
        except Exception:
            joining.leave(trainer, found, has_trained=False)
            raise
    return found


def _patch(model: Any, state: Any) -> None:
    from centrifuge._hf.wrapper import TRAINING, patch_of
    from centrifuge._training.trainers.record import exactness

    if (found := patch_of(model, TRAINING)) is None:
        found, said = _new_patch(model, state), f"patched {type(model).__name__}"
    else:
        _use_own_patch(found)
        said = f"{type(model).__name__} is patched already, and keeps its own settings"
    found.reports, found.verifies = True, found.verifies or _verifies
    subject = f"With drop={found.settings.drop}, the gradient" if found.settings.may_drop_rows else "The gradient"
    _say(state, f"{said}. {subject} is {exactness(found)}.")


class RunCallback(TrainerCallback):
    """Patches as training starts, so a Trainer which only evaluates is left alone, as is the script's own patch."""

    is_due = False
    grouping: Any = None

    def on_train_begin(self, args: Any, state: Any, *others: Any, **parts: Any) -> None:
        self.is_due = True
        with contextlib.suppress(OSError):  # this process has outlived the command, or is on another machine
            _trained.touch()
        if not _groups:
            return
        try:
            from centrifuge._training.trainers.sampling import GroupByPrefix

            self.grouping = GroupByPrefix()
            self.grouping.on_train_begin(args, state, *others, **parts)
        except Exception as error:
            self.grouping = None
            _say(state, f"the samples are not grouped by prefix. The cause: {error}")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self.grouping is not None:
            self.grouping.on_epoch_begin(args, state)
        if self.is_due:
            self.is_due = False
            try:
                _patch(model, state)
            except Exception as error:
                _say_left_alone(state, model, error)


_stock, _stock_train = CallbackHandler.on_train_begin, Trainer.train
_stock_init = Trainer.__init__


@functools.wraps(_stock_init)
def _init(self: Any, *args: Any, **kwargs: Any) -> None:
    """DPO and KTO may run their reference before their training begins."""
    if hasattr(self, private.TRL_PRECOMPUTE):
        from centrifuge._training.trainers import precomputing

        precomputing.wrap(type(self))
    _stock_init(self, *args, **kwargs)


@functools.wraps(_stock_train)
def _train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A callback is not told its trainer."""
    with active_trainer.running(self, resume_from_checkpoint):
        return _stock_train(self, resume_from_checkpoint, *args, **kwargs)


@functools.wraps(_stock)
def _on_train_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Frameworks rebind the default callbacks, and remove some from a trainer's."""
    if not any(isinstance(callback, RunCallback) for callback in self.callbacks):
        self.add_callback(RunCallback)
    return _stock(self, *args, **kwargs)


CallbackHandler.on_train_begin = _on_train_begin
Trainer.__init__ = _init
Trainer.train = _train
active_trainer.will_patch_all = True
