"""For a run that was patched without its author's code asking for it: where the patch fails, the run goes on stock."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.model.state import Patch
from centrifuge._training.trainers import joining, on_policy
from centrifuge._training.trainers.verifying import WrongGradient


@dataclasses.dataclass
class _Call:
    """Of `training_step`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Tensor | float = 0.0


class GivingWay:
    """Wraps `training_step`. If that raises, the patch is removed, and the optimizer step begins again.

    `report` gets the error once the stock model has shown that the patch was its cause.
    """

    def __init__(self, trainer: Any, patch: Patch, report: Callable[[Exception], None]) -> None:
        self._trainer = trainer
        self._patch = patch
        self._report = report
        self._first_step = self._step = trainer.state.global_step
        self._calls: list[_Call] = []  # of this optimizer step
        self._generation: dict[str, Any] = {}
        joined = joining.joined(trainer, patch)
        self._patched = trainer.training_step
        joined.undo.append(all_swapped([(vars(trainer), "training_step", self._train)]).close)

    def _train(self, *args: Any, **kwargs: Any) -> Any:
        if self._step != self._trainer.state.global_step or not self._calls:
            self._step = self._trainer.state.global_step
            self._calls = []
            if on_policy.trains_on_generations(self._trainer):
                self._generation = private.generation_state(self._trainer)
        self._calls.append(call := _Call(args, kwargs))
        try:
            call.loss = self._patched(*args, **kwargs)
            return call.loss
        except (WrongGradient, torch.OutOfMemoryError):  # the user asked for the one, and a trainer handles the other
            raise
        except Exception as error:
            if len(self._calls) > 1 and has_other_ranks():  # the earlier micro-batches have been reduced
                raise
            cause = error.with_traceback(None)  # which lets go of the pass's tensors
        loss = self._again_stock()
        self._report(cause)
        return loss

    def _again_stock(self) -> Any:
        """Returns what the trainer has yet to add to the step's loss."""
        trainer = self._trainer
        joining.leave(trainer, self._patch, has_trained=self._step != self._first_step)
        trainer.model.zero_grad()
        vars(trainer).update(self._generation)
        return sum(trainer.training_step(*call.args, **call.kwargs) - call.loss for call in self._calls)
