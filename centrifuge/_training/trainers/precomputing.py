"""DPO and KTO may score their data with the reference as they are built, before any run begins.

`wrap` has that pass share rows, if the model is patched or the launcher will patch it.
"""

import functools
from contextlib import ExitStack
from typing import Any

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime import active_trainer, private
from centrifuge._training.history import History
from centrifuge._training.settings import Settings
from centrifuge._training.trainers import others


def _wrapped(stock: Any) -> Any:
    @functools.wraps(stock)
    def precompute(self: Any, *args: Any, **kwargs: Any) -> Any:
        patch = patch_of(self.model, TRAINING)
        settings = Settings.of(0, None, None) if patch is None else patch.settings
        with ExitStack() as stack:
            if settings.compact is not False and (patch is not None or active_trainer.will_patch_all):
                history = History() if patch is None else patch.history
                others.patch_for_a_while(self.ref_model or self.model, settings, history, stack)
            return stock(self, *args, **kwargs)

    return precompute


def wrap(kind: type) -> None:
    """Takes the class of a trainer that is being built. TRL may be half imported at any earlier time."""
    for base in kind.__mro__:
        stock = vars(base).get(private.TRL_PRECOMPUTE)
        if stock is not None and base.__module__.startswith("trl.") and stock.__globals__ is not globals():
            setattr(base, private.TRL_PRECOMPUTE, _wrapped(stock))
