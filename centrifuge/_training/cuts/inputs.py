"""Reads the backbone's arguments, and makes those of a call on a part of the batch."""

import inspect
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from centrifuge._training.cuts import sequences
from centrifuge._training.cuts.schedule import Segment
from centrifuge._training.cuts.sequences import Sequence
from centrifuge._training.layers.unit import Code
from centrifuge._training.packing.request import UNREAD, Request
from centrifuge._training.prefixes import media
from centrifuge._training.prefixes.media import Media
from centrifuge._training.prefixes.tokens import Array, stirred

IDS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
_NOT_FOR_A_PART = *UNREAD, "labels", "use_cache"
_PLAIN = bool, int, float, str


class CannotCut(Exception):
    """Why a batch cannot be cut."""


class Prefix(NamedTuple):
    """All that the model is given for the start of one sequence."""

    by_token: dict[str, bytes]
    media: Media

    def equals(self, other: "Prefix") -> bool:
        return self.by_token == other.by_token and media.are_equal(self.media, other.media)


def keywords_of(request: Request, backbone: Code) -> dict[str, Any]:
    """The call's arguments by name, with the caller's own mask."""
    by_name = dict(zip(inspect.signature(backbone).parameters, request.args, strict=False))
    kwargs = request.kwargs | {MASK: request.stock_kwargs.get(MASK)} | by_name
    return {name: x for name, x in kwargs.items() if x is not None}


def has_multimodal_positions(backbone: nn.Module) -> bool:
    return hasattr(backbone, "compute_3d_position_ids")


def _multimodal_positions(backbone: nn.Module, kwargs: dict[str, Any]) -> Tensor | None:
    """Those that the model would give the whole batch. It could not work them out for a segment with no image."""
    compute: Any = backbone.compute_3d_position_ids
    given = kwargs | {"inputs_embeds": kwargs[IDS].new_empty(*kwargs[IDS].shape, 0)}
    parameters = inspect.signature(compute).parameters.values()
    return compute(**{x.name: given.get(x.name) for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD})


class Inputs:
    """One batch. Raises `CannotCut` for an argument whose part for a segment is not known.

    `needed` is [batch, seq]: the padding that a loss may read. None is all of it.
    """

    def __init__(
        self,
        kwargs: dict[str, Any],
        backbone: nn.Module,
        placeholders: list[int],
        needed: Tensor | None,
        with_left_padding: bool = True,
    ) -> None:
        ids = kwargs[IDS]
        self.given = kwargs
        self.backbone = backbone
        self.placeholders = placeholders
        self.shape = tuple(ids.shape)
        self.device = ids.device
        self.plain: dict[str, Any] = {}
        self.by_token: dict[str, Tensor] = {}  # each is [..., batch, seq]
        all_media = media.among(kwargs)
        for name, x in kwargs.items():
            if name not in all_media and name not in _NOT_FOR_A_PART:
                self._add(name, x)
        self._host = {name: x.flatten(-2).cpu().numpy() for name, x in self.by_token.items()}

        self.ids = self._host[IDS]  # like all arrays here, counted through the batch
        self.real = self._host[MASK] != 0 if MASK in self._host else numpy.ones(len(self.ids), dtype=bool)
        self.is_placeholder = numpy.isin(self.ids, placeholders)
        is_needed = numpy.ones_like(self.real) if needed is None else needed.flatten().cpu().numpy()
        self.reads_padding = bool((is_needed & ~self.real).any())
        self.sequences = sequences.find(self._starts(), self.real, is_needed, self.is_placeholder, with_left_padding)
        self.has_documents = len(self.sequences) > self.shape[0]
        self.has_media = bool(all_media)
        self.media = self._split(all_media)
        self._check_token_types()
        if self.has_media and POSITIONS not in self.by_token and has_multimodal_positions(backbone):
            self._add_multimodal_positions()

    def _add(self, name: str, x: object) -> None:
        if isinstance(x, _PLAIN) or (isinstance(x, Tensor) and not x.dim() and not x.requires_grad):
            self.plain[name] = x
            return
        batch, seq = self.shape
        dims = (2, 3) if name == POSITIONS else (2,)
        if not (isinstance(x, Tensor) and x.dim() in dims and x.shape[-2:] in ((batch, seq), (1, seq))):
            raise CannotCut(f"{name} does not have one number for each token")
        if x.requires_grad:
            raise CannotCut(f"{name} needs a gradient for each copy")
        self.by_token[name] = x.expand(*x.shape[:-2], batch, seq)

    def _add_multimodal_positions(self) -> None:
        positions = _multimodal_positions(self.backbone, self.given)
        if positions is not None:
            self.by_token[POSITIONS] = positions
            self._host[POSITIONS] = positions.flatten(-2).cpu().numpy()

    def _starts(self) -> Array:
        """With no mask, a document starts wherever the positions do. All else that tells of documents must agree."""
        starts = numpy.arange(len(self.ids)) % self.shape[1] == 0
        if POSITIONS in self._host and MASK not in self._host:
            positions = numpy.atleast_2d(self._host[POSITIONS])[0]  # with several axes, the text's comes first
            jumps = (positions != numpy.roll(positions, 1) + 1) & ~starts
            if positions[jumps].any():
                raise CannotCut("position_ids jump within a document. Let them count up by one")
            starts = starts | jumps
        begins = numpy.flatnonzero(starts).tolist()
        bounds = self.given.get("cu_seq_lens_q")
        if bounds is not None and bounds.tolist() != [*begins, len(starts)]:
            raise CannotCut("cu_seq_lens_q and position_ids disagree on where documents start. Make them agree")
        numbers = self.given.get("seq_idx")
        if numbers is not None and not numpy.array_equal(_changes(numbers), starts):
            raise CannotCut("seq_idx and position_ids disagree on where documents start. Make them agree")
        return starts

    def _split(self, all_media: Media) -> list[Media]:
        if not all_media:
            return [{} for _ in self.sequences]
        if any(x.requires_grad for x in all_media.values()):
            raise CannotCut("the images need a gradient for each copy. Pass images that do not require a gradient")
        parts = media.split(all_media, [self.ids[x.places(x.room)] for x in self.sequences], self.placeholders)
        if parts is None:
            raise CannotCut(f"the shapes of {' and '.join(all_media)} do not show which sequence each image is in")
        return parts

    def _check_token_types(self) -> None:
        """Text of a type of its own may see later tokens, as the prompt of a prefix language model does."""
        types = self._host.get("token_type_ids")
        if types is not None and len(numpy.unique(types[self.real & ~self.is_placeholder])) > 1:
            raise CannotCut("token_type_ids may let a token see later ones")

    # Comparing sequences.

    def keys(self) -> list[bytes]:
        """For each sequence, one number for each token that stands for all of its inputs.

        Equal tokens with other inputs could have one number only by chance. `are_copies` rules that out.
        """
        words: Any = 0
        for x in self._host.values():
            for axis in numpy.atleast_2d(x):
                words = stirred(words, axis)
        pairs = zip(self.sequences, media.numbered(self.media), strict=True)
        return [(words[sequence.places(sequence.real)] + number).tobytes() for sequence, number in pairs]

    def prefix(self, number: int, length: int) -> Prefix:
        sequence = self.sequences[number]
        places = sequence.places(min(length, sequence.length))
        return Prefix({name: x[..., places].tobytes() for name, x in self._host.items()}, self.media[number])

    def are_copies(self, numbers: list[int], length: int) -> bool:
        first = self.prefix(numbers[0], length)
        return all(first.equals(self.prefix(number, length)) for number in numbers[1:])

    # The arguments of a call.

    def text_place(self) -> int:
        """Of some token that is no placeholder."""
        return int(self.is_placeholder.argmin())

    def has_images(self, segment: Segment) -> bool:
        return segment.parent is None and any(self.media[numbers[0]] for numbers in segment.rows)

    def at(self, name: str, places: Array) -> Tensor:
        x = self.by_token[name]
        return x.flatten(-2)[..., torch.from_numpy(places).to(x.device)]

    def for_segment(self, segment: Segment, counts_positions: bool) -> dict[str, Any]:
        """A sequence that ends sooner is filled up with a token that no earlier one can see."""
        own: list[Sequence] = [self.sequences[numbers[0]] for numbers in segment.rows]
        columns = numpy.arange(segment.stop)
        starts = numpy.array([[each.start] for each in own])
        last = numpy.array([[each.room - 1] for each in own])
        beyond = numpy.maximum(columns - last, 0)
        places = numpy.where(beyond, self.text_place(), starts + columns)
        new = slice(segment.start, None)

        kwargs = self.plain | {name: self.at(name, places[:, new]) for name in self.by_token.keys() - {MASK, POSITIONS}}
        if MASK in self.by_token:  # which covers the cached tokens too
            mask = self.at(MASK, places)
            kwargs[MASK] = mask.masked_fill(torch.from_numpy(beyond > 0).to(mask.device), 0)
        if POSITIONS in self.by_token:
            positions = self.at(POSITIONS, (starts + columns - beyond)[:, new])
            kwargs[POSITIONS] = positions + torch.from_numpy(beyond[:, new]).to(positions)
        elif counts_positions:
            kwargs[POSITIONS] = torch.arange(segment.start, segment.stop, device=self.device).repeat(len(own), 1)
        if segment.parent is None:
            kwargs |= media.joined([self.media[numbers[0]] for numbers in segment.rows])
        return kwargs

    def last_position(self) -> int:
        return int(self._host[POSITIONS].max()) if POSITIONS in self._host else self.shape[1] - 1


def _changes(numbers: Tensor) -> Array:
    """Where a row begins, or has another number than just before."""
    return numbers.diff(prepend=numbers[:, :1] - 1).ne(0).flatten().cpu().numpy()
