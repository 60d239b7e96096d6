"""Joins a `Trainer` that is training a patched model: reads its progress, and adds to its logs."""

from typing import Any

from transformers import TrainerCallback

from centrifuge._training.selection.audit import History
from centrifuge._training.selection.choice import Batch


class _KeptShare(TrainerCallback):
    """Logs the share of this process's real tokens that were kept since the last training log."""

    def __init__(self, history: History) -> None:
        self.history, self.kept, self.real = history, history.kept, history.real

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        kept, real = self.history.kept - self.kept, self.history.real - self.real
        if real and ("loss" in logs or "train_loss" in logs):
            logs["kept_share"] = state.log_history[-1]["kept_share"] = kept / real
            self.kept, self.real = self.history.kept, self.history.real


def join(trainer: Any, history: History, batch: Batch) -> tuple[int, int]:
    """Returns the optimizer steps done, and the run's number of them."""
    callbacks = trainer.callback_handler.callbacks
    if not any(isinstance(callback, _KeptShare) and callback.history is history for callback in callbacks):
        callbacks.insert(0, _KeptShare(history))  # before those that report the logs
    if batch.keep is None and "keep" in (getattr(trainer.train_dataset, "column_names", None) or ()):
        history.warn_once(
            "Centrifuge got no keep in this batch, though the data set has such a column. To use it, set "
            "remove_unused_columns=False, with a collator that passes it on."
        )
    return trainer.state.global_step, trainer.state.max_steps
