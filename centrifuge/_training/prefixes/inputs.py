"""Checks that all which a layer reads of a shared prefix is what it read when the prefix was cached."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from centrifuge._runtime import transfers
from centrifuge._runtime.transfers import Numbers
from centrifuge._training.packing.arguments import Arguments, by_token, fingerprint, flatten, token_axis
from centrifuge._training.packing.packer import Packer
from centrifuge._training.packing.request import UNREAD
from centrifuge._training.prefixes.split import CannotShare, Split
from centrifuge._training.prefixes.tokens import documents_of

OTHER_DOCUMENTS = (
    "the model is called with other padding or documents than the micro-batch has. Pass each micro-batch to the "
    "model unchanged"
)
_OTHER_INPUTS = "the layers' inputs for the same tokens differ from one micro-batch to the next"


class InputCheck:
    """For one pass. It compares each tensor once, however many layers get it, and caches it for later passes."""

    def __init__(self, packer: Packer, split: Split) -> None:
        self._packer = packer
        self._split = split
        self._compared: dict[Hashable, object] = {}  # each is held, so that its mark stays its own

    def first_layer(self, arguments: Arguments, later_masks: list[object], others: Numbers | None) -> None:
        """Also takes the model's own inputs and the later layers' masks, while the pass can do without a cache.

        Its one wait for the device also checks the split, and brings over the `others`.
        """
        inputs = self._layer_inputs(arguments, skipped=None)
        for mask in later_masks:
            inputs += self._keys_seen(mask)
        inputs += self._packer.model_inputs().by_token.values()
        faults = Numbers(self._has_other_documents(), *self._differences(0, inputs))
        transfers.fetch(faults, self._split.numbers, others)
        has_other_documents, *differences = faults.read()
        if has_other_documents:
            raise CannotShare(OTHER_DOCUMENTS)
        self._split.check()
        if any(differences):
            raise CannotShare(_OTHER_INPUTS)

    def later_layer(self, number: int, arguments: Arguments, hidden: Tensor) -> None:
        differences = self._differences(number, self._layer_inputs(arguments, skipped=hidden))
        if differences and any(Numbers(*differences).read()):
            raise CannotShare(_OTHER_INPUTS)

    def _has_other_documents(self) -> Tensor:
        layout = self._packer.layout
        planned = self._split.cache.plan.on(layout.device).documents[self._split.turn]
        return (documents_of(layout.real(layout.device), layout.starts(layout.device)) != planned).any()

    def _is_new(self, mark: Hashable, x: object) -> bool:
        if mark in self._compared:
            return False
        self._compared[mark] = x
        return True

    def _keys_seen(self, mask: object) -> list[Tensor]:
        visibility = self._packer.masks.visibility(mask)
        if visibility.last is not None:
            raise CannotShare("some tokens see later ones")
        if not self._is_new(id(visibility), visibility):
            return []
        self._packer.spans(mask, self._split.packing)  # raises if it shows copies different rows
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

    def _differences(self, layer: int, inputs: list[Tensor]) -> list[Tensor]:
        split = self._split
        return [split.differs((layer, i), split.packing.take(x.detach())[0]) for i, x in enumerate(inputs)]
