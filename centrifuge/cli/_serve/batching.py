"""Continuous batching lets a request set only what the model's own settings have turned on. This turns sampling on.

transformers then sorts the vocabulary twice for each token, which on a CPU takes as long as a small model does. There
the settings can be read at no cost, so that work is left out where no request of the batch needs it.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingTopKLogitsWarper,
    ContinuousBatchingTopPLogitsWarper,
)


class _TopK(ContinuousBatchingTopKLogitsWarper):
    """A greedy request has a `top_k` of 1. It gets the first of several best tokens, as from `argmax`."""

    manager: Any

    def __call__(self, scores: Any, tensor_arg: Tensor) -> Any:
        top_k, best = tensor_arg[: len(scores), None], scores.argmax(-1, keepdim=True)
        if scores.is_cpu:
            samples = self.manager.batch_processor.model_runner.do_sample = bool((top_k > 1).any())
            if not samples:
                return scores
        if not scores.is_cpu or ((top_k > 1) & (top_k < scores.shape[1])).any():
            scores = super().__call__(scores, tensor_arg)
        others = torch.arange(scores.shape[1], device=scores.device) != best
        return scores.masked_fill(others & (top_k == 1), -torch.inf)


class _TopP(ContinuousBatchingTopPLogitsWarper):
    def __call__(self, scores: Any, tensor_arg: Tensor) -> Any:
        keeps_all = scores.is_cpu and (tensor_arg[: len(scores)].view(torch.float32) == 1).all()
        return scores if keeps_all else super().__call__(scores, tensor_arg)


def _start(model: Any, stock: Any, **options: Any) -> Any:
    config = copy.deepcopy(model.generation_config)
    config.update(do_sample=True, temperature=0.5, top_k=1, top_p=0.5)  # each request that samples sets all three
    manager = stock(generation_config=config, **options)
    for processor in manager.logit_processor.logits_processor:
        if isinstance(processor, ContinuousBatchingTopKLogitsWarper):
            processor.__class__, vars(processor)["manager"] = _TopK, manager
        elif isinstance(processor, ContinuousBatchingTopPLogitsWarper):
            processor.__class__, processor.top_p = _TopP, 1.0
    return manager


def allow_sampling(model: Any) -> Any:
    if hasattr(model, "init_continuous_batching"):
        model.init_continuous_batching = functools.partial(_start, model, model.init_continuous_batching)
    return model
