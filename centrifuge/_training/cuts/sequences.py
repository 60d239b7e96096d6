"""A batch's sequences, as cutting sees them. The plan of a step and each pass read them alike."""

from typing import NamedTuple

import numpy

from centrifuge._training.prefixes.tokens import Array


class Sequence(NamedTuple):
    """A row of the batch, or one of the documents that are packed into a row."""

    start: int  # its first place, counted through the batch
    room: int  # the places up to the end of its row or its document
    real: int  # of those, up to its last real token
    length: int  # of those, up to the last one that must be computed
    least_cut: int  # the shortest first segment, which holds all of its images and its left padding
    placeholders: int  # how many of its tokens stand for images

    def places(self, length: int) -> Array:
        return numpy.arange(self.start, self.start + length)


def _end(mask: Array) -> int:
    """The length up to the last entry that is set."""
    return int(numpy.flatnonzero(mask).max(initial=-1)) + 1


def _sequence(start: int, real: Array, needed: Array, is_placeholder: Array) -> Sequence:
    real_length = _end(real)
    images_end = _end(is_placeholder)
    gaps_end = _end(~real[:real_length])
    length = max(real_length, images_end, _end(needed))
    least_cut = max(images_end, gaps_end) + 1
    return Sequence(start, len(real), real_length, length, least_cut, int(is_placeholder.sum()))


def find(starts: Array, real: Array, needed: Array, is_placeholder: Array, with_left_padding: bool) -> list[Sequence]:
    """Each array is a mask [batch, seq]. Padding that is `needed` is computed."""
    begins = numpy.flatnonzero(starts).tolist()
    masks = [x.ravel() for x in (real, needed, is_placeholder)]
    bounds = list(zip(begins, [*begins[1:], real.size], strict=True))
    if not with_left_padding:
        is_used = masks[0] | masks[1] | masks[2]
        bounds = [(start + int(is_used[start:stop].argmax()), stop) for start, stop in bounds]
    return [_sequence(start, *(x[start:stop] for x in masks)) for start, stop in bounds]
