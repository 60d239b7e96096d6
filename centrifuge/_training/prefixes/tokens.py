"""Reads the documents of a micro-batch, before the model has seen it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from centrifuge._runtime import transfers
from centrifuge._training.ops.visibility import document_starts
from centrifuge._training.prefixes import media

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
    has_images: bool = False  # and their digests are among the others

    # With a mask and no positions, they count from each row's first real token. This is [batch, 1]: its column.
    left_padding: Array | None = None
    reads_left_padding: bool = False  # which then belongs to its document, as in some models that are cut

    def by_column(self) -> "Tokens":
        """With the positions that a model gives them by itself."""
        if self.left_padding is None:
            return self
        return self._replace(positions=self.positions + self.left_padding, left_padding=None)

    def last_position(self) -> int:
        return int(self.by_column().positions.max())

    def places(self) -> list[Array]:
        """The places of each document's rows."""
        real = numpy.flatnonzero(self.documents >= 0)
        start = real - real % self.ids.shape[1] + self.documents.ravel()[real]
        return numpy.split(real, numpy.flatnonzero(numpy.diff(start)) + 1) if len(real) else []

    def all_words(self) -> Array:
        """For each place, one number that stands for its inputs."""
        return (self.ids + (self.positions << 32) + self.others).ravel()

    def words(self) -> list[Array]:
        """Those of each document."""
        words = self.all_words()
        return [words[places] for places in self.places()]


def stirred(digest: Array | int, x: Array) -> Array:
    """The digest of each entry, with one more input."""
    mixed = (digest + x.astype(numpy.int64)) * _MIXER
    return mixed ^ (mixed >> 29)


def documents_of(real: Tensor, starts: Tensor) -> Tensor:
    return document_starts(starts).masked_fill(~real, -1)


def _is_readable(ids: object, mask: object = None, *_: object) -> bool:
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64) or not ids.numel():
        return False
    return mask is None or (isinstance(mask, Tensor) and mask.shape == ids.shape)


def _columns(batch: object) -> dict[str, list[Any]]:
    """The arguments of `_read`, for each input that is readable."""
    if not isinstance(batch, Mapping):
        ids, *others = batch if isinstance(batch, tuple | list) and batch else (batch,)
        found = {"": [ids, None, None, *(x for x in others if isinstance(x, Tensor) and not x.is_floating_point())]}
    elif all(isinstance(batch.get(f"{a}_{b}"), Tensor) for a in ("prompt", "completion") for b in ("ids", "mask")):
        found = {"": [torch.cat((batch[f"prompt_{x}"], batch[f"completion_{x}"]), 1) for x in ("ids", "mask")]}
    else:
        names = [name.removesuffix(_IDS) for name in batch if str(name).endswith(_IDS)]
        found = {x: [batch.get(x + end) for end in _COLUMNS] for x in names}
    return {name: columns for name, columns in found.items() if _is_readable(*columns)}


def is_readable(batch: object) -> bool:
    return bool(_columns(batch))


def _read(ids: Tensor, mask: Tensor | None = None, positions: object = None, *others: object) -> Tokens:
    """All are on the host."""
    column = torch.arange(ids.shape[1])
    if isinstance(positions, Tensor):
        positions = positions[0] if positions.dim() == 3 else positions  # with several axes, the text's comes first
    is_given = isinstance(positions, Tensor) and positions.shape in (ids.shape, (1, ids.shape[1]))
    counted = (torch.as_tensor(positions).long() if is_given else column).expand(ids.shape)
    jumps = (counted.roll(1, 1) + 1 != counted) & (mask is None)
    real = torch.ones_like(jumps) if mask is None else mask != 0
    digest: Any = ((mask is not None) + 2 * is_given) << 60  # a cache holds the inputs that it was computed from
    for x in others:
        if isinstance(x, Tensor) and x.shape == ids.shape and not x.is_floating_point():
            digest = stirred(digest, x.numpy())
    tokens = Tokens(ids.long().numpy().copy(), counted.numpy().copy(), documents_of(real, jumps).numpy(), digest)
    if mask is None or is_given:
        return tokens
    left_padding = real.numpy().argmax(1, keepdims=True)
    return tokens._replace(positions=tokens.positions - left_padding, left_padding=left_padding)


def _with_images(tokens: Tokens, batch: Mapping[Any, Any], placeholders: list[int]) -> Tokens:
    """Lets only sequences with the same images share. TRL's GRPO has a list of images for each row."""
    documents = tokens.places()
    listed = batch.get("images")
    if isinstance(listed, list) and len(listed) == len(tokens.ids):
        found: Any = [listed[places[0] // tokens.ids.shape[1]] for places in documents]
    elif tensors := media.among(batch):
        found = media.split(tensors, [tokens.ids.ravel()[places] for places in documents], placeholders)
    else:
        return tokens
    if found is None or not any(found):
        return tokens
    digests = numpy.ones(tokens.ids.size, dtype=numpy.int64)
    for places, own in zip(documents, found, strict=True):
        digests[places] = media.digest(own)
    return tokens._replace(others=stirred(tokens.others, digests.reshape(tokens.ids.shape)), has_images=True)


def read_all(batches: Iterable[object], placeholders: list[int] | None = None) -> list[dict[str, Tokens]]:
    """For each batch, one entry for each input that a model may be called on, as KTO's `input_ids` and `KL_input_ids`.

    With the model's `placeholders`, the images are read too. The tokens of all batches take one wait for the device.
    """
    given = [(batch, _columns(batch)) for batch in batches]
    tensors = [x for _, inputs in given for columns in inputs.values() for x in columns if isinstance(x, Tensor)]
    on_host = dict(zip(map(id, tensors), transfers.download(tensors), strict=True))
    found = []
    for batch, inputs in given:
        read = {name: _read(*(on_host.get(id(x), x) for x in columns)) for name, columns in inputs.items()}
        if placeholders and isinstance(batch, Mapping):
            read = {name: _with_images(tokens, batch, placeholders) for name, tokens in read.items()}
        found.append(read)
    return found


def read(batch: object, placeholders: list[int] | None = None) -> dict[str, Tokens]:
    return read_all([batch], placeholders)[0]
