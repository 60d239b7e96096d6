"""A KV cache that adds a token in place, for a trainer's sampling. transformers' copies all keys for each new one."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

_SPARE_TOKENS = 64  # so the keys are copied once for this many new ones


class _Room:
    """The memory of a layer's keys or values, with space for more tokens."""

    def __init__(self) -> None:
        self._memory = torch.empty(0)
        self._filled: Tensor | None = None

    def append(self, old: Tensor, new: Tensor) -> Tensor:
        """`torch.cat((old, new), -2)`. It copies `old` only if that is not the last result, or the space is used up."""
        start = old.shape[-2]
        stop = start + new.shape[-2]
        if old is not self._filled or stop > self._memory.shape[-2]:
            self._memory = old.new_empty(*old.shape[:-2], stop + _SPARE_TOKENS, old.shape[-1])
            self._memory[..., :start, :] = old
        self._memory[..., start:stop, :] = new
        self._filled = self._memory[..., :stop, :]
        return self._filled


def _fits(old: Tensor | None, new: Tensor) -> bool:
    if type(old) is not Tensor or type(new) is not Tensor:
        return False
    has_same_shape = old.shape[:-2] == new.shape[:-2] and old.shape[-1] == new.shape[-1]
    return has_same_shape and old.dtype == new.dtype and old.device == new.device


class GrowingLayer(DynamicLayer):
    """Takes over the state of a plain layer."""

    keys: Tensor
    values: Tensor

    def __init__(self, plain: DynamicLayer) -> None:
        self.__dict__.update(vars(plain))
        self._room_for_keys = _Room()
        self._room_for_values = _Room()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        fits = _fits(self.keys, key_states) and _fits(self.values, value_states)
        if not fits or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys = self._room_for_keys.append(self.keys, key_states)
        self.values = self._room_for_values.append(self.values, value_states)
        return self.keys, self.values


def grow_in_place(cache: Any) -> None:
    """Changes the layers of full attention. Other kinds of layer or cache stay as they are."""
    if type(cache) is DynamicCache and not cache.offloading:
        cache.layers[:] = [GrowingLayer(x) if type(x) is DynamicLayer else x for x in cache.layers]
