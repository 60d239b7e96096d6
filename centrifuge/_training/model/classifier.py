"""The patch of a transformers classifier of sequences, such as a reward model, or of tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.model.backbone import Arriving, arriving, warn_of_eval_mode
from centrifuge._training.model.headless import HeadlessPatch
from centrifuge._training.model.state import take_batch

_SEQUENCES = "ForSequenceClassification"
_TOKENS = "ForTokenClassification"


def _is_for(model: nn.Module, *tasks: str) -> bool:
    return any(kind.__name__.endswith(tasks) for kind in type(model).__mro__)


def is_classifier(model: PreTrainedModel) -> bool:
    return _is_for(model, _SEQUENCES, _TOKENS) and not model.config.is_encoder_decoder


class ClassifierPatch(HeadlessPatch):
    """The patch of a classifier, whose head is small, and stays as it is."""

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.trains:
            return args, self._read_batch(dict(kwargs))
        if self.shares_without_gradient and kwargs.get("use_cache") is None:  # a trainer reads the scores alone
            return args, kwargs | {"use_cache": False}
        return None

    @torch.compiler.disable
    def _read_batch(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        batch = take_batch(kwargs)
        labels = kwargs.get("labels")
        mask = kwargs.get("attention_mask")
        if _is_for(self.model, _TOKENS):
            batch.scored = labels != -100 if isinstance(labels, Tensor) else None
        elif isinstance(mask, Tensor):
            batch.scored = torch.zeros_like(mask, dtype=torch.bool)
        arriving.set(Arriving(batch))
        return kwargs

    def _after(self, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if torch.is_grad_enabled() and output is not None and isinstance(kwargs.get("labels"), Tensor):
            self._finish(*output[:2], kwargs["labels"])

    @torch.compiler.disable
    def _finish(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        if loss.requires_grad and not (self.trains or self.is_bypassed):
            loss.register_hook(warn_of_eval_mode)
        elif loss.requires_grad and isinstance(self.latest.step, FilteredStep) and _is_for(self.model, _TOKENS):
            self.latest.step.thin_at_logits(logits, labels)
