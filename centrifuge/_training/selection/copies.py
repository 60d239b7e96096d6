"""Finds a batch's copies: rows whose whole visible past equals another row's. It waits for the device once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._training.ops.packing import Packing, bits, differs
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.visibility import document_starts

LEAST_RUN = 32  # two documents share rows only if they agree on this many
_HASHED_WORDS = 16  # of each input's row. The exact comparison reads them all


def _mixed(x: Tensor) -> Tensor:
    """Stirs 64 bits, by multiplications that wrap."""
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        x = (x ^ (x >> 31)) * factor
    return x


def ranks(real: Tensor, starts: Tensor) -> Tensor:
    """For each row, how many real ones its document has up to it."""
    before = F.pad(real.cumsum(1), (1, 0))
    return before[:, 1:] - before.gather(1, document_starts(starts))


def _first_copies(real: Tensor, starts: Tensor, inputs: list[Tensor], last: Tensor | None) -> tuple[Tensor, Tensor]:
    """The place of each row's first copy, by a hash of its past; and whether an exact comparison finds that wrong."""
    place = torch.arange(real.numel(), device=real.device).view_as(real)
    start, rank = document_starts(starts), ranks(real, starts)
    digest = rank
    for x in inputs:
        digest = _mixed(digest) + bits(x)[..., :_HASHED_WORDS].sum(2, dtype=torch.int32)
    sums = F.pad((_mixed(digest) * real).cumsum(1), (1, 0))
    past = sums[:, 1:] - sums.gather(1, start)
    past = past if last is None else past.gather(1, last) + _mixed(rank)  # a row's past then ends with its block
    opening = torch.zeros_like(past).scatter_add_(1, start, past * (real & (rank == LEAST_RUN))).gather(1, start)
    keys, order = torch.where(real & (opening != 0), past + _mixed(opening), place).flatten().sort(stable=True)
    leaders = document_starts(F.pad(keys[1:] != keys[:-1], (1, 0))[None])[0]
    first = torch.empty_like(order).index_copy_(0, order, order[leaders]).view_as(real)

    # By induction: a row is a copy if its inputs are, and the real row before it is a copy of the one before its first.
    previous = first.flatten()[F.pad(document_starts(real.view(1, -1))[0, :-1], (1, 0))].view_as(real)
    links = torch.stack((rank, real, previous * (rank > 1)), 2)
    inputs = inputs if last is None else [*inputs, first.gather(1, last)]
    return first, torch.stack([differs(x, first) for x in (links, *inputs)]).any()


def find(
    real: Tensor, starts: Tensor, needed: Tensor, inputs: list[Tensor], backend: str, last: Tensor | None = None
) -> Packing | None:
    """None if nothing is saved. The masks are [batch, seq], and `inputs` all that a row's first layer reads.

    Rows that are not `needed` are skipped. With no `inputs`, no copies are looked for.
    """
    first = place = torch.arange(real.numel(), device=real.device).view_as(real)
    if inputs and real.shape[1] >= LEAST_RUN:
        first, wrong = _first_copies(real.contiguous(), starts, inputs, last)
        first = torch.where(wrong, place, first)
    computed = needed & (first == place)
    count, copies = torch.stack((computed.sum(), (first != place).sum())).tolist()
    return Packing(first, Rows(computed, backend, count), copies) if 0 < count < real.numel() else None
