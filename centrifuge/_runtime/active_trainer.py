"""The `Trainer` that is running. It does not tell its model or its callbacks, so wrappers of ours note it here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Active(NamedTuple):
    trainer: Any
    resumed_from: Any  # what its `train` was given: a folder, True for the latest checkpoint, or None


will_patch_all = False  # `centrifuge run` will patch each trainer's model, once it starts to train
_active: ContextVar[Active | None] = ContextVar("centrifuge_trainer", default=None)


def current() -> Active | None:
    return _active.get()


@contextmanager
def running(trainer: Any, resumed_from: Any = None) -> Iterator[None]:
    """Within the same trainer's run, the checkpoint stays the run's."""
    outer = _active.get()
    if resumed_from is None and outer is not None and outer.trainer is trainer:
        resumed_from = outer.resumed_from
    token = _active.set(Active(trainer, resumed_from))
    try:
        yield
    finally:
        _active.reset(token)
