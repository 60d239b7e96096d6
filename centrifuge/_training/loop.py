"""`whole_step`."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, Generic, TypeVar, overload

from torch import nn

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.model import order
from centrifuge._training.prefixes import planning, tokens
from centrifuge._training.prefixes.gradients import hook_obstacle

Batch = TypeVar("Batch")
_AT_END = "end_of_dataloader"  # of accelerate's loaders. It tells `accumulate` to step, though the count is not full


def _reordered(batches: list[Batch], patches: list[Any]) -> list[Batch]:
    """The caller vouches for their own code. What the model is known to remember still counts."""
    better = planning.in_order(batches, patches[0].sharing)
    if better is batches:
        return batches
    for patch in patches:
        if hook_obstacle(patch.model.parameters()):  # which the plan names
            return batches
        if reason := order.state_between_passes(patch, batches):
            patch.history.warn_of_work(
                "leaves the micro-batches in their own order, and so computes some prefixes again", reason
            )
            return batches
    return better


def _turns(batches: list[Batch], patches: list[Any], reorder: bool) -> Generator[Batch, None, None]:
    for patch in patches:
        if patch.sharing.accumulation is not None:  # of a loop that was left, and is still referred to
            patch.sharing.accumulation.close()
    if reorder:
        batches = _reordered(batches, patches)
    accumulation = planning.plan(batches, [patch.sharing for patch in patches])
    for batch in batches:
        with planning.turn(accumulation):
            yield batch


def _checked(batches: list[Batch]) -> list[Batch]:
    if not all(map(tokens.is_readable, batches)):
        raise TypeError(
            "whole_step needs each micro-batch's token ids as [batch, seq]: under input_ids in a dict, with any "
            "attention_mask in the same shape; or as a tensor, alone or first in a tuple."
        )
    return batches


class _Steps(Generic[Batch]):
    """A loader's micro-batches, read one optimizer step ahead. Each pass over it is an epoch."""

    def __init__(self, loader: Any, accumulation: int, patches: list[Any], reorder: bool) -> None:
        self._loader = loader
        self._accumulation = accumulation
        self._patches = patches
        self._reorder = reorder

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def sampler(self) -> Any:
        """The loader's, on which Lightning calls `set_epoch`."""
        return getattr(self._loader, "sampler", None)

    def _next_step(self, source: Iterator[Batch]) -> list[Batch]:
        """It does not read past the end of accelerate's loader, which would then leave the accelerator."""
        batches = []
        for batch in source:
            batches.append(batch)
            if len(batches) == self._accumulation or getattr(self._loader, _AT_END, False):
                break
        return _checked(batches)

    def __iter__(self) -> Iterator[Batch]:
        source = iter(self._loader)
        while batches := self._next_step(source):
            is_last_step = getattr(self._loader, _AT_END, False)
            with closing(_turns(batches, self._patches, self._reorder)) as turns:
                for number, batch in enumerate(turns, 1):
                    if is_last_step:
                        setattr(self._loader, _AT_END, number == len(batches))
                    yield batch


@overload
def whole_step(batches: Iterable[Batch], *models: nn.Module, reorder: bool = ...) -> Iterator[Batch]: ...


@overload
def whole_step(
    batches: Iterable[Batch], *models: nn.Module, reorder: bool = ..., accumulation: int
) -> Iterable[Batch]: ...


def whole_step(
    batches: Iterable[Batch], *models: nn.Module, reorder: bool = False, accumulation: int | None = None
) -> Iterable[Batch]:
    """Yields the micro-batches of one optimizer step. A prefix that several have is computed for all of them at once.

    Run each one's forward and `backward()` before you take the next. The gradient is whole after the last backward.
    Any use of it before that raises, also if the loop ends early. `zero_grad()` starts anew.

    Args:
        batches: each is a dict with `input_ids`, and any `attention_mask` or `position_ids`; or a tensor of token
            ids; or a tuple that starts with one.
        models: the patched model, and any other that is called on the batches, such as a reference model.
        reorder: whether to yield those with one prefix after each other, which shares more if they are scattered.
        accumulation: the micro-batches in a step. With it, `batches` is a whole data loader, and the result stands in
            for that loader in any number of epochs.
    """
    if isinstance(batches, nn.Module) or not models:
        raise TypeError("whole_step takes the micro-batches and then the model, as in whole_step(batches, model).")
    if accumulation is not None and (type(accumulation) is not int or accumulation < 1):
        raise ValueError(f"accumulation is the number of micro-batches in a step, from 1 up; got {accumulation!r}")
    patches = [patch_of(model, TRAINING) for model in models]
    if None in patches:
        raise ValueError("This model is not patched; call centrifuge.patch(model) first.")
    if not all(patch.settings.caches_prefixes for patch in patches):
        raise ValueError(
            "This model is patched with whole_step=False or compact=False, and so shares no prefixes. Patch it again "
            "without that option, or leave whole_step out."
        )
    if accumulation is not None:
        return _Steps(batches, accumulation, patches, reorder)
    return _turns(_checked(list(batches)), patches, reorder)
