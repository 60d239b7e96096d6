"""Checks that all which a layer reads of a shared prefix is what it read when the prefix was cached."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from centrifuge._training.packing.arguments import Arguments, by_token, fingerprint, flatten, token_axis
from centrifuge._training.packing.packer import Packer
from centrifuge._training.packing.request import UNREAD
from centrifuge._training.prefixes.split import CannotShare, Split


class InputCheck:
    """For one pass. It compares each tensor once, however many layers get it, and caches it for later passes."""

    def __init__(self, packer: Packer, split: Split) -> None:
        self._packer = packer
        self._split = split
        self._compared: dict[Hashable, object] = {}  # each is held, so that its mark stays its own

    def first_layer(self, arguments: Arguments, later_masks: list[object]) -> None:
        """Also takes the model's own inputs and the later layers' masks, while the pass can do without a cache."""
        inputs = self._layer_inputs(arguments, skipped=None)
        for mask in later_masks:
            inputs += self._keys_seen(mask)
        self._compare(0, [*inputs, *self._packer.model_inputs().by_token.values()])

    def later_layer(self, number: int, arguments: Arguments, hidden: Tensor) -> None:
        self._compare(number, self._layer_inputs(arguments, skipped=hidden))

    def _is_new(self, mark: Hashable, x: object) -> bool:
        if mark in self._compared:
            return False
        self._compared[mark] = x
        return True

    def _keys_seen(self, mask: object) -> list[Tensor]:
        visibility = self._packer.masks.visibility(mask)
        if visibility.last is not None:
            raise CannotShare("some rows see later ones")
        if not self._is_new(id(visibility), visibility):
            return []
        self._packer.spans(mask, self._split.own)  # raises if it shows copies different rows
        return [self._packer.layout.keys_seen(visibility)]

    def _layer_inputs(self, arguments: Arguments, skipped: Tensor | None) -> list[Tensor]:
        """Each is [batch or 1, seq, ...]."""
        args, kwargs = arguments
        leaves: list[Any] = []
        flatten((args, {name: x for name, x in kwargs.items() if name not in UNREAD}), leaves)
        masks = self._packer.masks.among(leaves)
        inputs = []
        for place, x in enumerate(leaves):
            if place in masks:
                inputs += self._keys_seen(masks[place])
            elif isinstance(x, Tensor) and x is not skipped:
                axis = token_axis(x, *self._packer.layout.shape)
                if axis is not None and self._is_new(fingerprint(x), x):
                    inputs.append(by_token(x, axis))
        return inputs

    def _compare(self, layer: int, inputs: list[Tensor]) -> None:
        split = self._split
        faults = [split.differs((layer, i), split.packing.take(x.detach())[0]) for i, x in enumerate(inputs)]
        if faults and torch.stack([x.to(split.packing.device) for x in faults]).any():
            raise CannotShare("the layers' inputs for the same tokens differ from one to the next")
