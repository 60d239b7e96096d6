"""`whole_step`."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.model import order
from centrifuge._training.prefixes import planning, tokens
from centrifuge._training.prefixes.gradients import hook_obstacle

Batch = TypeVar("Batch")


def _reordered(batches: list[Batch], patches: list[Any]) -> list[Batch]:
    """The caller vouches for their own code. What the model is known to remember still counts."""
    better = planning.in_order(batches, patches[0].sharing)
    if better is batches:
        return batches
    for patch in patches:
        if hook_obstacle(patch.model.parameters()):  # which the plan names
            return batches
        if reason := order.state_between_passes(patch, batches):
            patch.history.warn_of_work("the micro-batches in their own order", reason)
            return batches
    return better


def _turns(batches: list[Batch], patches: list[Any], reorder: bool) -> Iterator[Batch]:
    for patch in patches:
        if patch.sharing.accumulation is not None:  # of a loop that was left, and is still referred to
            patch.sharing.accumulation.close()
    if reorder:
        batches = _reordered(batches, patches)
    accumulation = planning.plan(batches, [patch.sharing for patch in patches])
    for batch in batches:
        with planning.turn(accumulation):
            yield batch


def whole_step(batches: Iterable[Batch], *models: nn.Module, reorder: bool = False) -> Iterator[Batch]:
    """Yields the micro-batches of one optimizer step. A prefix that several have is computed for all of them at once.

    Run each one's forward and `backward()` before you take the next. The gradient is whole after the last backward.
    Any use of it before that raises, also if the loop ends early. `zero_grad()` starts anew.

    Args:
        batches: each is a dict with `input_ids`, and any `attention_mask` or `position_ids`; or a tensor of token
            ids; or a tuple that starts with one.
        models: the patched model, and any other that is called on the batches, such as a reference model.
        reorder: whether to yield those with one prefix after each other, which shares more if they are scattered.
    """
    if isinstance(batches, nn.Module) or not models:
        raise TypeError("whole_step takes the micro-batches and then the model, as in whole_step(batches, model).")
    patches = [patch_of(model, TRAINING) for model in models]
    listed = list(batches)
    if None in patches:
        raise ValueError("This model is not patched; call centrifuge.patch(model) first.")
    if not all(patch.settings.caches_prefixes for patch in patches):
        raise ValueError("This model is patched with whole_step=False or compact=False, and so shares no prefixes.")
    if not all(map(tokens.read, listed)):
        raise TypeError(
            "whole_step needs each micro-batch's token ids as [batch, seq]: under input_ids in a dict, with any "
            "attention_mask in the same shape; or as a tensor, alone or first in a tuple."
        )
    return _turns(listed, patches, reorder)
