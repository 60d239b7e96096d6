"""Importing this gives every later `Trainer` the callback of `centrifuge run`."""

import contextlib
import dataclasses
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from centrifuge.cli._run.command import SETTINGS

_settings = json.loads(os.environ[SETTINGS])
_trained, _groups = Path(_settings.pop("trained")), _settings.pop("group_by_prefix")
_verifies = _settings.pop("verify")


class RunCallback(TrainerCallback):
    """Patches as training starts, so a Trainer which only evaluates is left alone, as is the script's own patch."""

    is_due = False

    def on_train_begin(self, *args: Any, **parts: Any) -> None:
        self.is_due = True
        if _groups:
            from centrifuge._training.trainers.sampling import GroupByPrefix

            self.grouping = GroupByPrefix()
            self.grouping.on_train_begin(*args, **parts)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if _groups:
            self.grouping.on_epoch_begin(args, state)
        if not self.is_due:
            return
        from centrifuge import patch
        from centrifuge._hf.wrapper import TRAINING, patch_of
        from centrifuge._training.trainers.record import exactness

        self.is_due = False
        if (found := patch_of(model, TRAINING)) is None:
            found, said = patch_of(patch(model, **_settings), TRAINING), f"patched {type(model).__name__}"
        else:
            said = f"{type(model).__name__} is patched already, and keeps its own settings"
            if _settings["check_recomputation"]:
                found.configure(dataclasses.replace(found.settings, check_recomputation=True))
        found.reports, found.verifies = True, found.verifies or _verifies
        subject = f"With drop={found.settings.drop}, the gradient" if found.settings.may_drop_rows else "The gradient"
        said += f". {subject} is {exactness(found)}"
        with contextlib.suppress(FileNotFoundError):  # this process has outlived the command, or is on another machine
            _trained.touch()
        if state.is_world_process_zero:
            print(f"centrifuge run: {said}.", file=sys.stderr)


_stock = CallbackHandler.on_train_begin


@functools.wraps(_stock)
def _on_train_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Frameworks rebind the default callbacks, and remove some from a trainer's."""
    if not any(isinstance(callback, RunCallback) for callback in self.callbacks):
        self.add_callback(RunCallback)
    return _stock(self, *args, **kwargs)


CallbackHandler.on_train_begin = _on_train_begin
