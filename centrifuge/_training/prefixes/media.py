"""Images, videos and sounds among a batch's inputs: which sequence each belongs to, and a digest of them.

A sequence holds placeholder tokens, and the model puts a tower's features in their places, in order.
"""

import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

Media = dict[str, Tensor]  # by the model's keywords, such as `pixel_values`

_NAMES = re.compile("pixel|image|video|audio|input_features|spatial_shapes|second_per_grid")
_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]
_DIGEST_WIDTH = 1021  # a prime, so that no image's rows line up with it


def among(inputs: Mapping[Any, object]) -> Media:
    return {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.dim() and _NAMES.search(str(name))}


def placeholder_ids(config: Any) -> list[int]:
    found = (getattr(config, name, None) for name in _PLACEHOLDERS)
    return sorted({x for x in found if isinstance(x, int)})


def _counts(x: Tensor, tokens: NDArray[Any], runs: NDArray[Any]) -> NDArray[Any] | None:
    """How many entries of x each sequence has, given its number of placeholder `tokens`, and of `runs` of those."""
    is_patches = x.dim() == 2 and x.is_floating_point()
    if not is_patches and len(x) == len(tokens) and tokens.all():
        return numpy.ones_like(tokens)
    if not is_patches and len(x) == runs.sum():
        return runs
    counts, rest = numpy.divmod(len(x) * tokens, tokens.sum())
    return None if rest.any() else counts


def split(media: Media, sequences: list[NDArray[Any]], placeholders: list[int]) -> list[Media] | None:
    """The media of each sequence of token ids. None if the shapes do not show whose they are."""
    marks = [numpy.isin(ids, placeholders) for ids in sequences]
    kinds = {token for ids, mark in zip(sequences, marks, strict=True) for token in numpy.unique(ids[mark])}
    if len(sequences) == 1 and kinds:
        return [media]
    if len(kinds) != 1:
        return None
    tokens = numpy.array([mark.sum() for mark in marks])
    runs = numpy.array([(numpy.diff(mark.astype(int), prepend=0) == 1).sum() for mark in marks])
    parts: list[Media] = [{} for _ in sequences]
    for name, x in media.items():
        counts = _counts(x, tokens, runs)
        if counts is None:
            return None
        for own, part in zip(parts, x.split(counts.tolist()), strict=True):
            if len(part):
                own[name] = part
    return parts


def joined(parts: list[Media]) -> Media:
    """Inverse of `split`."""
    present = [part for part in parts if part]
    if len(present) == 1:
        return present[0]
    names = dict.fromkeys(name for part in present for name in part)
    return {name: torch.cat([part[name] for part in present]) for name in names}


def are_equal(a: Media, b: Media) -> bool:
    if a.keys() != b.keys():
        return False
    return all(x.dtype == b[name].dtype and torch.equal(x, b[name].to(x.device)) for name, x in a.items())


def numbered(parts: list[Media]) -> list[int]:
    """A number for each, which equal ones have in common."""
    distinct: list[Media] = []
    numbers = []
    for part in parts:
        numbers.append(next((i for i, other in enumerate(distinct) if are_equal(part, other)), len(distinct)))
        if numbers[-1] == len(distinct):
            distinct.append(part)
    return numbers


def _sums(x: Tensor) -> bytes:
    """Of its bytes as a table, along both axes. So only a small part of an image leaves its device."""
    raw = x.detach().contiguous().flatten().view(torch.uint8)
    words = raw.view(torch.int32) if x.itemsize % 4 == 0 else raw
    whole = len(words) // _DIGEST_WIDTH * _DIGEST_WIDTH
    table = words[:whole].view(-1, _DIGEST_WIDTH)
    sums = table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), words[whole:].int()
    return torch.cat(sums).cpu().numpy().tobytes()


def digest(x: object) -> int:
    """Of one sequence's media: tensors, or the images themselves, which TRL's GRPO keeps. It only guides a plan."""
    if isinstance(x, Mapping):
        return digest(list(x.values()))
    if isinstance(x, list | tuple):
        return hash(tuple(map(digest, x)))
    if isinstance(x, Tensor):
        return zlib.crc32(_sums(x))
    return zlib.crc32(x.tobytes() if hasattr(x, "tobytes") else str(x).encode())
