"""The batch on which a model's cache is tried: a real sequence, and one that parts from it. It is cut twice."""

from typing import Any, NamedTuple

import numpy
import torch

from centrifuge._training.cuts.inputs import MASK, POSITIONS, Inputs
from centrifuge._training.cuts.schedule import Segment
from centrifuge._training.prefixes import media
from centrifuge._training.prefixes.tokens import Array

_MOST_TEXT = 1024  # tokens, after any images
_LEAST_WIDTH = 8  # of a segment
_PADDING = 3  # tokens at the end of the second sequence


class Form(NamedTuple):
    """What a batch has that a model may treat otherwise. Each form gets a trial of its own."""

    has_media: bool
    has_documents: bool
    has_left_padding: bool
    reads_padding: bool
    size: int  # it grows with each fourfold length


class Trial(NamedTuple):
    inputs: Inputs
    segments: list[Segment]


def _example(inputs: Inputs) -> int:
    """The number of the sequence that has most to try."""
    own = inputs.sequences
    return max(range(len(own)), key=lambda i: (bool(inputs.media[i]), own[i].least_cut > 1, own[i].real))


def form_of(inputs: Inputs) -> Form:
    example = inputs.sequences[_example(inputs)]
    has_left_padding = not all(inputs.real[each.places(each.real)].all() for each in inputs.sequences)
    size = min(example.real, _MOST_TEXT).bit_length() // 2
    return Form(inputs.has_media, inputs.has_documents, has_left_padding, inputs.reads_padding, size)


def _keywords(inputs: Inputs, number: int, places: Array) -> dict[str, Any]:
    """For two sequences with the tokens at these `places` [2, length], in the form that the caller uses."""
    length = places.shape[1]
    columns = numpy.tile(numpy.arange(length), (2, 1))
    if inputs.has_documents:
        places = places.reshape(1, -1)
        columns = columns.reshape(1, -1)
    kwargs = inputs.plain | {name: inputs.at(name, places) for name in inputs.by_token.keys() & inputs.given.keys()}
    if POSITIONS in kwargs:
        kwargs[POSITIONS] = torch.from_numpy(columns).to(kwargs[POSITIONS]).expand_as(kwargs[POSITIONS])
    if inputs.reads_padding:
        kwargs[MASK][1, -_PADDING:] = 0
    if "seq_idx" in inputs.given:
        kwargs["seq_idx"] = torch.from_numpy((columns == 0).cumsum(1) - 1).to(inputs.given["seq_idx"])
    if "cu_seq_lens_q" in inputs.given:
        bounds = inputs.given["cu_seq_lens_q"].new_tensor([0, length, 2 * length])
        kwargs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": length, "max_length_k": length}
    return kwargs | media.joined([inputs.media[number]] * 2)


def trial_of(inputs: Inputs) -> Trial:
    """With images, the first cut follows them closely, which shows whether a prompt's tokens see later ones."""
    number = _example(inputs)
    example = inputs.sequences[number]
    own = example.places(min(max(example.real, example.least_cut - 1), example.least_cut + _MOST_TEXT))
    first = max(example.least_cut + _LEAST_WIDTH, 0 if example.placeholders else len(own) // 3) | 1
    length = max(len(own), first + 2 * _LEAST_WIDTH) | 1  # odd, as a model may group its tokens
    second = (first + length) // 2

    is_text = inputs.real & ~inputs.is_placeholder
    text = numpy.flatnonzero(is_text) if is_text.any() else numpy.array([inputs.text_place()])
    one = numpy.concatenate((own, numpy.resize(text, length - len(own))))
    other = numpy.concatenate((one[:first], numpy.resize(text[::-1], length - first)))
    kwargs = _keywords(inputs, number, numpy.stack((one, other)))

    root = Segment([[0, 1]], 0, first)
    middle = Segment([[0], [1]], first, second, root)
    last = Segment([[1], [0]], second, length, middle)
    return Trial(Inputs(kwargs, inputs.backbone, inputs.placeholders, needed=None), [root, middle, last])
