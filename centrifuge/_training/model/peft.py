"""Importing this has PEFT tell a patched model what it needs. For any other model, PEFT is as it was."""

import functools
from typing import Any

import peft
from packaging.version import Version
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner

from centrifuge._hf.wrapper import TRAINING

_stock_get_prompt = PeftModel.get_prompt
_stock_forward = BaseTuner.forward


@functools.wraps(_stock_get_prompt)
def _get_prompt(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Under prompt tuning, PEFT calls this just before the model. The virtual tokens are in no argument of that."""
    patch = getattr(self.base_model, TRAINING, None)
    if patch is not None and self.training:
        patch.virtual_tokens = self.active_peft_config.num_virtual_tokens
    return _stock_get_prompt(self, *args, **kwargs)


@functools.wraps(_stock_forward)
def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Before 0.21, PEFT calls a model's `forward` directly, and so goes past its hooks."""
    patch = vars(self.model).get(TRAINING)
    if patch is None:
        return _stock_forward(self, *args, **kwargs)
    return patch.with_own_hooks(self.model.forward, args, kwargs)


PeftModel.get_prompt = _get_prompt
if Version(peft.__version__).release < (0, 21):
    BaseTuner.forward = _forward
