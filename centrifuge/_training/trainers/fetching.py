"""Importing this lets a patched model see its `Trainer`'s micro-batches, from the first step on.

A trainer tells its model nothing before the first forward pass, and may be built before or after `patch`. So the
method is wrapped on the class. For any other model it is as it was.
"""

import functools
from typing import Any

from torch import nn
from transformers.trainer import Trainer

from centrifuge._hf.wrapper import TRAINING, patch_of

_stock = Trainer.get_batch_samples


@functools.wraps(_stock)
def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
    from centrifuge._training.trainers.joining import joined_to

    batches, items = _stock(self, *args, **kwargs)
    patch = patch_of(self.model, TRAINING) if isinstance(self.model, nn.Module) else None
    if patch is not None:
        joined_to(self, patch).fetched(batches, items)
    return batches, items


Trainer.get_batch_samples = get_batch_samples
