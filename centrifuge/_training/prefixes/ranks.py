"""Moves samples or micro-batches between ranks, so that a group is on one rank and all have about as many rows."""

import io
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from centrifuge._training.prefixes import grouping, tokens
from centrifuge._training.prefixes.grouping import Summary, distinct_rows
from centrifuge._training.prefixes.plan import LEAST_GAIN


def deal(own: list[Summary | None], group: Any = None) -> list[list[int]] | None:
    """For each rank, which of this one's micro-batches should go there.

    None if all stay, as they do if any has no summary.

    All ranks must call it.
    """
    everyones: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, own, group)
    summaries = list(itertools.chain(*everyones))
    start = dist.get_rank(group) * len(own)
    if None in summaries or len(set(map(len, everyones))) > 1 or min(len(own), len(everyones)) < 2:
        return None
    hands = grouping.deal(summaries, len(everyones))
    longest = max(distinct_rows(summaries[i] for i in hand) for hand in hands)
    if longest > (1 - LEAST_GAIN) * max(map(distinct_rows, everyones)):
        return None
    return [[i - start for i in hand if 0 <= i - start < len(own)] for hand in hands]


def _as_bytes(parcel: Any) -> bytes:
    torch.save(parcel, file := io.BytesIO())
    return file.getvalue()


def exchange(parcels: list[Any], device: torch.device, group: Any = None) -> list[Any]:
    """Sends each rank its parcel, and returns those that arrive, with their tensors on the host."""
    packed = list(map(_as_bytes, parcels))
    sizes = torch.tensor(list(map(len, packed)), device=device)
    dist.all_to_all_single(arriving := torch.empty_like(sizes), sizes, group=group)
    sent = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8).to(device)
    lengths = arriving.tolist()
    dist.all_to_all_single(got := sent.new_empty(sum(lengths)), sent, lengths, sizes.tolist(), group)
    return [torch.load(io.BytesIO(x.numpy().tobytes()), "cpu", weights_only=False) for x in got.cpu().split(lengths)]


def _is_text(batch: Any) -> bool:
    """A micro-batch that holds images or objects should stay."""
    return isinstance(batch, Mapping) and all(
        type(x) in (int, float, bool) or (isinstance(x, Tensor) and x.dim() <= 2 and "pixel" not in name)
        for name, x in batch.items()
    )


def _moved(batch: Any, device: torch.device) -> dict[str, Any]:
    """A copy, as a view would take all of its storage along."""
    return {name: x.to(device, copy=True) if isinstance(x, Tensor) else x for name, x in batch.items()}


def balanced(batches: list[Any], device: torch.device, may_move: bool) -> list[Any]:
    """This rank's micro-batches, after an exchange that evens out the distinct rows.

    All ranks must call it. Nothing moves unless all say that it may.
    """
    read = tokens.read_all(batch if may_move and _is_text(batch) else None for batch in batches)
    if (leaving := deal([Summary.of(next(iter(each.values()))) if each else None for each in read])) is None:
        return batches
    parcels = [[_moved(batches[i], torch.device("cpu")) for i in each] for each in leaving]
    return [_moved(batch, device) for parcel in exchange(parcels, device) for batch in parcel]
