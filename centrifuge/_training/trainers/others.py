"""The other language models that a trainer holds: its reference, its teachers and its reward models."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime.swapping import swapped
from centrifuge._training.history import History
from centrifuge._training.layers import parallelism
from centrifuge._training.model.new_patch import new_patch
from centrifuge._training.settings import Settings

_ON_THE_MICRO_BATCHES = "ref_model", "teacher_model", "teacher_models"
_REWARDS = "reward_model", "reward_funcs"


def _held(trainer: Any, names: tuple[str, ...]) -> Iterator[nn.Module]:
    for name in names:
        found = vars(trainer).get(name)
        listed = found.values() if isinstance(found, Mapping) else found if isinstance(found, list) else [found]
        yield from (x for x in listed if isinstance(x, nn.Module))


def on_the_micro_batches(trainer: Any) -> list[nn.Module]:
    """The model that trains, and those that are called on the same tokens."""
    found = [x for x in (trainer.model, *_held(trainer, _ON_THE_MICRO_BATCHES)) if isinstance(x, nn.Module)]
    return list(dict.fromkeys(found))


def patch_for_a_while(model: nn.Module, like: Settings, history: History, stack: ExitStack) -> None:
    """Has the model share rows in its passes with no gradient, until the stack is closed."""
    patch = patch_of(model, TRAINING)
    if patch is None:
        try:
            parallelism.check_parameters(model, filters=False)
            patch = new_patch(model, Settings.of(0, None, None, backend=like.backend, whole_step=like.whole_step), None)
        except (NotImplementedError, TypeError) as error:
            history.warn_once(f"Centrifuge saves nothing on the trainer's {type(model).__name__}. The cause: {error}")
            return
        patch.join_trainer = lambda *_: None
        patch.history.warnings = history.warnings
        stack.callback(patch.remove)
    if patch.settings.compact is not False:
        stack.enter_context(swapped(vars(patch), "shares_without_gradient", True))


def patched(trainer: Any, like: Settings, history: History) -> ExitStack:
    """Patches them all, until the result is closed."""
    stack = ExitStack()
    own = patch_of(trainer.model, TRAINING)
    for model in dict.fromkeys(_held(trainer, (*_ON_THE_MICRO_BATCHES, *_REWARDS))):
        if patch_of(model, TRAINING) is not own:
            patch_for_a_while(model, like, history, stack)
    return stack
