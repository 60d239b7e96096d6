"""Finds a batch's copies: rows whose whole visible past equals another row's. They form a tree."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._training.ops.visibility import document_ends, document_starts
from centrifuge._training.packing.rows import Packing, Tree

LEAST_RUN = 32  # two documents share rows only if they agree on this many
_HASHED_WORDS = 16  # of each input's row. The exact comparison reads them all
_WORDS_IN_CACHE = 2**17


class Documents(NamedTuple):
    """Where a batch's documents lie. Each field is [batch, seq]."""

    real: Tensor  # the rows that later ones may depend on
    starts: Tensor
    needed: Tensor  # the others are skipped
    last: Tensor | None = None  # of each row's block, as in a `Visibility`


def _bits(x: Tensor) -> Tensor:
    """[batch, seq, ...] as whole numbers [batch, seq, n], which are equal where the rows are, NaN or not."""
    if not (x.is_floating_point() or x.is_complex()):
        return x.reshape(*x.shape[:2], -1)
    raw = x.detach().reshape(-1).contiguous()
    raw = raw.as_strided(raw.shape, (1,)).view(torch.uint8)  # one element is contiguous at any stride
    is_aligned = not (len(raw) // (x.shape[0] * x.shape[1]) | raw.storage_offset()) % 4
    return (raw.view(torch.int32) if is_aligned else raw).view(*x.shape[:2], -1)


def differs(x: Tensor, first: Tensor) -> Tensor:
    """Whether any row of x [batch or 1, seq, ...] is not that at its place in `first`."""
    x, theirs = _bits(x), first.flatten() if len(x) == len(first) else first.flatten() % first.shape[1]
    rows = x.flatten(0, 1)
    if x.is_cuda or len(theirs) * x.shape[2] < _WORDS_IN_CACHE:
        return (rows.index_select(0, theirs).view(*first.shape, -1) != x).any()
    own = torch.arange(first.numel()) % len(rows)
    pairs = torch.stack((own, theirs))[:, own != theirs].split(max(1, _WORDS_IN_CACHE // x.shape[2]), 1)
    return torch.tensor(not all(torch.equal(rows.index_select(0, a), rows.index_select(0, b)) for a, b in pairs))


def _mixed(x: Tensor) -> Tensor:
    """Stirs 64 bits, by multiplications that wrap."""
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        x = (x ^ (x >> 31)) * factor
    return x


def digest_of(tensors: list[Tensor], device: torch.device) -> Tensor:
    """One number for all their shapes and values, on the device."""
    digest = torch.zeros((), dtype=torch.int64, device=device)
    for x in tensors:
        digest = _mixed(digest + hash(x.shape) // 2)
        if x.numel():
            words = _bits(x.reshape(1, 1, -1)).flatten().to(device)
            digest = digest + _mixed(words + _mixed(torch.arange(1, len(words) + 1, device=device))).sum()
    return digest


def _running_sum(x: Tensor, start: Tensor) -> Tensor:
    """Within each document."""
    sums = x.cumsum(1)
    return sums - (sums - x).gather(1, start)


def _leaders(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts `keys`, and where each one's run of equals begins in it."""
    keys, order = keys.flatten().sort(stable=True)
    return order, document_starts(F.pad(keys[1:] != keys[:-1], (1, 0))[None])[0]


def _parents(first: Tensor, real: Tensor, start: Tensor) -> Tensor:
    """The first copy of the real row before each, or -1."""
    before = F.pad(document_starts(real)[:, :-1], (1, 0))
    return first.gather(1, before).where(_running_sum(real.long(), start) > real, -1)


def _first_copies(documents: Documents, inputs: list[Tensor], least_run: int) -> tuple[Tensor, Tensor]:
    """Each row's first copy, and the hash of its past by which that was found.

    If an exact comparison finds a collision, each row is its own.
    """
    real, starts, _, last = documents
    place = torch.arange(real.numel(), device=real.device).view(real.shape)
    start = document_starts(starts)
    digest = rank = _running_sum(real.long(), start)
    for x in inputs:
        digest = _mixed(digest) + _bits(x)[..., :_HASHED_WORDS].sum(2)
    past = _running_sum(_mixed(digest) * real, start)
    past = past if last is None else past.gather(1, last) + _mixed(rank)  # a row's past then ends with its block
    opening = torch.zeros_like(past).scatter_add_(1, start, past * (real & (rank == least_run))).gather(1, start)
    hashes = past + _mixed(opening)
    order, leaders = _leaders(torch.where(real & (opening != 0), hashes, place))
    first = torch.empty_like(order).index_copy_(0, order, order[leaders]).view_as(place)

    # By induction: a row is a copy if its inputs are, and its parent is its first copy's.
    links = [real, _parents(first, real, start), *([] if last is None else [first.gather(1, last)])]
    has_collided = torch.stack([differs(x, first) for x in (torch.stack(links, 2), *inputs)]).any()
    return torch.where(has_collided, place, first), hashes


def _depth_first(
    documents: Documents, first: Tensor, hashes: Tensor, computed: Tensor, count: int, copies: int
) -> Packing:
    """A row comes after its parent and the subtrees of its earlier siblings.

    Siblings go by their hashes, so the same sequences are packed alike in any order, and kernels round them alike.
    """
    real, starts = documents[:2]
    start = document_starts(starts)
    so_far = F.pad(computed.cumsum(1), (1, 0))
    below = torch.where(real, so_far.gather(1, document_ends(starts)) - so_far[:, :-1], computed).flatten()
    size = torch.zeros_like(below).index_add_(0, first.flatten(), below)
    by_hash = hashes.flatten().argsort(stable=True)
    order, leaders = _leaders(_parents(first, real, start).flatten()[by_hash])
    order = by_hash[order]
    earlier = (sizes := size.index_select(0, order)).cumsum(0) - sizes
    stride = torch.empty_like(size).index_copy_(0, order, earlier - earlier[leaders] + 1)[first]
    number = _running_sum(stride * real, start) + stride * ~real - 1
    index = number.where(computed, count).flatten().argsort()[:count]
    return Packing(tuple(real.shape), real.device, index, Tree(first, real, starts, number + size[first]), copies)


def find(
    documents: Documents, inputs: list[Tensor], others: dict[str, Tensor], least_run: int = LEAST_RUN
) -> tuple[Packing, list[str]]:
    """Copies are equal in `inputs`; with none, there are none. Also names the `others` in which they differ.

    Each is [batch or 1, seq, ...]. This waits for the device once.
    """
    shape = tuple(documents.real.shape)
    device = documents.real.device
    first = hashes = place = torch.arange(shape[0] * shape[1], device=device).view(shape)
    if inputs:
        first, hashes = _first_copies(documents, inputs, least_run)
    computed = documents.needed & (first == place)
    checks = [differs(x, first) for x in others.values()]
    count, copies, *unlike = torch.stack((computed.sum(), (first != place).sum(), *checks)).tolist()
    if copies:
        names = [name for name, differ in zip(others, unlike, strict=True) if differ]
        return _depth_first(documents, first, hashes, computed, count, copies), names
    index = torch.nonzero_static(computed.flatten(), size=count)[:, 0] if 0 < count < computed.numel() else None
    return Packing(shape, device, index), []
