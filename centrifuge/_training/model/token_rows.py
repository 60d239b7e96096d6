"""Gives the head one row for each distinct token that a caller reads, so that the batch's logits never exist."""

import torch
from torch import Tensor

from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._training.packing.packer import Packer


def _numbered(x: Tensor) -> tuple[Tensor, int]:
    """A number from 0 up for each entry, which is the same for equal ones; and how many numbers there are."""
    values, numbers = x.unique(return_inverse=True)
    return numbers, len(values)


class TokenRows:
    """For one pass. Each of its tensors has an entry for each token. A place is a position counted through the batch.

    Copies with the same target and temperature share a row. Each rank of a `group` gets a slice of the rows.
    """

    own_targets: Tensor  # for each row that the head gets, once they `are_picked`
    own_temperatures: Tensor
    fused_labels: Tensor | None = None  # that the model has been given for a fused head, and that must follow the rows

    def __init__(
        self, places: Tensor, targets: Tensor, temperatures: Tensor, is_read: Tensor, group: SequenceGroup | None
    ) -> None:
        self.are_picked = False
        self._tokens = len(places)
        self._read = is_read.nonzero()[:, 0]
        self._places = places[self._read]
        self._targets = targets[self._read]
        self._temperatures = temperatures[self._read]
        self._group = group

    def gathered(self, hidden: Tensor, packer: Packer | None) -> Tensor:
        """The head's input, [1, rows, hidden], from the backbone's output."""
        rows = self._places
        if packer is not None and packer.knows(hidden):
            rows = packer.packing.on(rows.device).source.flatten()[rows]
            hidden = packer.rows_of(hidden, packer.packing)
        kinds = rows
        for x in (self._targets, self._temperatures):
            numbers, count = _numbered(x)
            kinds = kinds * count + numbers
        self._row_of_token, self._count = _numbered(kinds)
        tokens = torch.arange(len(rows), device=rows.device)
        picked = tokens.new_empty(self._count).scatter_(0, self._row_of_token, tokens)  # any of the equal ones
        if self._group is not None:
            picked = picked[self._group.own_index(self._count, picked.device)]
        self.own_targets = self._targets[picked]
        self.own_temperatures = self._temperatures[picked]
        if self.fused_labels is not None:
            self.fused_labels.data = self.own_targets[None]
        self.are_picked = True
        return hidden.flatten(0, 1).index_select(0, rows[picked].to(hidden.device))[None]

    def for_each_token(self, x: Tensor) -> Tensor:
        """From one number for each of the head's rows. A token that is not read gets 0."""
        if self._group is not None:
            x = self._group.gather(x, self._count)
        return x.new_zeros(self._tokens).index_copy(0, self._read, x[self._row_of_token])
