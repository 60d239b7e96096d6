"""Before 0.21, PEFT calls a model's `forward` directly, and so goes past its hooks. Importing this has it run ours."""

import functools
from typing import Any

from peft.tuners.tuners_utils import BaseTuner

from centrifuge._hf.wrapper import TRAINING
from centrifuge._runtime import private

_stock = BaseTuner.forward


@functools.wraps(_stock)
def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    patch = vars(self.model).get(TRAINING)
    return _stock(self, *args, **kwargs) if patch is None else patch.with_own_hooks(self.model.forward, args, kwargs)


if private.calls_forward_directly(_stock):
    BaseTuner.forward = _forward
