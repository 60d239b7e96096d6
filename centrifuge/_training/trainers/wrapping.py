"""Importing this has a `Trainer` tell a patched model of itself, and show it each step's micro-batches ahead.

A trainer tells its model nothing, and may be built before or after `patch`. So its methods are wrapped on the class.
For any other model they are as they were.
"""

import functools
from typing import Any

from torch import nn
from transformers.trainer import Trainer

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime import active_trainer
from centrifuge._training.trainers import precomputing
from centrifuge._training.trainers.joining import joined_to

_stock_init = Trainer.__init__
_stock_train = Trainer.train
_stock_training_step = Trainer.training_step
_stock_get_batch_samples = Trainer.get_batch_samples


@functools.wraps(_stock_init)
def init(self: Any, *args: Any, **kwargs: Any) -> None:
    precomputing.wrap(type(self))
    _stock_init(self, *args, **kwargs)


@functools.wraps(_stock_train)
def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    with active_trainer.running(self, resume_from_checkpoint):
        return _stock_train(self, resume_from_checkpoint, *args, **kwargs)


@functools.wraps(_stock_training_step)
def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
    with active_trainer.running(self):
        return _stock_training_step(self, *args, **kwargs)


@functools.wraps(_stock_get_batch_samples)
def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
    batches, items = _stock_get_batch_samples(self, *args, **kwargs)
    patch = patch_of(self.model, TRAINING) if isinstance(self.model, nn.Module) else None
    if patch is not None:
        joined_to(self, patch).fetched(batches, items)
    return batches, items


Trainer.__init__ = init
Trainer.train = train
Trainer.training_step = training_step
Trainer.get_batch_samples = get_batch_samples
