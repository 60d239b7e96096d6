"""Reads the documents of a micro-batch, before the model has seen it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from centrifuge._training.ops.visibility import document_starts

Array = NDArray[Any]
_IDS = "input_ids"
_MIXER = 0x2545F4914F6CDD1D
_COLUMNS = _IDS, "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"


class Tokens(NamedTuple):
    """A micro-batch's inputs, each [batch, seq], on the host. A place is a position counted through the batch."""

    ids: Array
    positions: Array
    documents: Array  # the column at which each row's document starts, or -1 for padding
    others: Array | int = 0  # a hash of what else the model may be given for each token

    def places(self) -> list[Array]:
        """The places of each document's rows."""
        real = numpy.flatnonzero(self.documents >= 0)
        start = real - real % self.ids.shape[1] + self.documents.ravel()[real]
        return numpy.split(real, numpy.flatnonzero(numpy.diff(start)) + 1) if len(real) else []

    def words(self) -> list[Array]:
        """For each row of each document, one number that stands for its inputs."""
        words = (self.ids + (self.positions << 32) + self.others).ravel()
        return [words[places] for places in self.places()]


def documents_of(real: Tensor, starts: Tensor) -> Array:
    return document_starts(starts).masked_fill(~real, -1).cpu().numpy()


def _read(ids: object, mask: object = None, positions: object = None, *others: object) -> Tokens | None:
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64) or not ids.numel():
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        return None
    column = torch.arange(ids.shape[1])
    if isinstance(positions, Tensor):
        positions = positions[0] if positions.dim() == 3 else positions  # with several axes, the text's comes first
    is_given = isinstance(positions, Tensor) and positions.shape in (ids.shape, (1, ids.shape[1]))
    counted = (torch.as_tensor(positions).cpu().long() if is_given else column).expand(ids.shape)
    jumps = (counted.roll(1, 1) + 1 != counted) & (mask is None)
    real = torch.ones_like(jumps) if mask is None else mask.cpu() != 0
    digest: Any = ((mask is not None) + 2 * is_given) << 60  # a cache holds the inputs that it was computed from
    for x in others:
        if isinstance(x, Tensor) and x.shape == ids.shape and not x.is_floating_point():
            digest = (digest + x.cpu().long().numpy()) * _MIXER
    return Tokens(ids.cpu().long().numpy().copy(), counted.numpy().copy(), documents_of(real, jumps), digest)


def read(batch: object) -> dict[str, Tokens]:
    """One entry for each input that a model may be called on, as KTO's `input_ids` and `KL_input_ids`."""
    if not isinstance(batch, Mapping):
        ids, *others = batch if isinstance(batch, tuple | list) and batch else (batch,)
        found = {"": _read(ids, None, None, *others)}
    elif all(isinstance(batch.get(f"{a}_{b}"), Tensor) for a in ("prompt", "completion") for b in ("ids", "mask")):
        found = {"": _read(*(torch.cat((batch[f"prompt_{x}"], batch[f"completion_{x}"]), 1) for x in ("ids", "mask")))}
    else:
        names = [name.removesuffix(_IDS) for name in batch if str(name).endswith(_IDS)]
        found = {x: _read(*(batch.get(x + end) for end in _COLUMNS)) for x in names}
    return {name: tokens for name, tokens in found.items() if tokens is not None}
