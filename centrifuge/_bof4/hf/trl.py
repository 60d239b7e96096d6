"""Stops TRL from sampling with vLLM beside 4-bit weights, which it could not update there."""

import functools
from typing import Any

from trl.generation.vllm_generation import VLLMGeneration

from centrifuge._bof4.hf.replacing import QUANTIZED

_stock = VLLMGeneration.__init__


@functools.wraps(_stock)
def _checked(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if any(isinstance(module, QUANTIZED) for module in model.modules()):
        raise NotImplementedError(
            "TRL sends vLLM a model's dense parameters, which BOF4 layers do not have, so vLLM would sample from the "
            "policy as it was before training. Set use_vllm=False, or train on the dense model."
        )
    _stock(self, model, *args, **kwargs)


VLLMGeneration.__init__ = _checked
