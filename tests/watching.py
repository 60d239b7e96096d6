"""Small data sets for a `Trainer`, and a callback that watches its step."""

import copy

import pytest
import torch
from models import gradient_error, oracle_forward, token_losses, tokens
from trainers import QUIET
from transformers import TrainerCallback

import centrifuge

Dataset = pytest.importorskip("datasets").Dataset


ONE_STEP = QUIET | {"max_steps": 1, "save_strategy": "no", "max_grad_norm": 0}


SENTENCES = ["The cat sat on the mat.", "Rain is wet, mostly so.", "One two", "A longer line of plain text here."]


def rows(count, **columns):
    ids = tokens(count)
    return Dataset.from_dict({"input_ids": ids, "labels": ids, **columns})


class Watch(TrainerCallback):
    """Collects each training pass's inputs and rows, and the gradient that the optimizer is about to get."""

    def __init__(self, trainer):
        self.model, self.passes, self.logs = trainer.model, [], []
        self.oracle = centrifuge.unpatch(copy.deepcopy(self.model)).train()
        for module in self.oracle.modules():
            vars(module).update({"gradient_checkpointing": False} if "gradient_checkpointing" in vars(module) else {})
            vars(module).pop("forward", None)  # TRL's would call the model that it was made for
        trainer.add_callback(self)
        self.model.register_forward_hook(self.note, with_kwargs=True)

    def note(self, model, args, kwargs, output):
        if model.training and torch.is_grad_enabled():
            self.passes.append((kwargs, centrifuge.last_step(model)))

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.trained = copy.deepcopy(self.model)
        for ours, theirs in zip(self.trained.parameters(), self.model.parameters(), strict=True):
            ours.grad = None if theirs.grad is None else theirs.grad.clone()

    def oracle_losses(self, kwargs, step):
        inputs = {name: kwargs[name] for name in ("input_ids", "attention_mask", "position_ids") if name in kwargs}
        return token_losses(oracle_forward(self.oracle, step.keep, **inputs).logits, kwargs["labels"])

    def error(self):
        for kwargs, step in self.passes:
            (self.oracle_losses(kwargs, step) * step.weight).sum().backward()
        return gradient_error(self.trained, self.oracle)
