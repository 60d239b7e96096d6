"""Moves whole micro-batches between ranks, so that a group is on one rank and all have about as many distinct rows."""

import io
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from centrifuge._training.prefixes import tokens
from centrifuge._training.prefixes.grouping import Summary, deal, distinct_rows
from centrifuge._training.prefixes.plan import LEAST_GAIN


def _summary(batch: Any) -> Summary | None:
    """None for one that should stay, as it holds images or objects."""
    is_text = isinstance(batch, Mapping) and all(
        type(x) in (int, float, bool) or (isinstance(x, Tensor) and x.dim() <= 2 and "pixel" not in name)
        for name, x in batch.items()
    )
    return Summary.of(next(iter(found.values()))) if is_text and (found := tokens.read(batch)) else None


def _as_bytes(batches: list[Any]) -> bytes:
    """A view would take all of its storage along."""
    copies = [{name: x.clone() if isinstance(x, Tensor) else x for name, x in batch.items()} for batch in batches]
    torch.save(copies, file := io.BytesIO())
    return file.getvalue()


def _exchanged(parcels: list[list[Any]], device: torch.device) -> list[Any]:
    """Sends each rank its parcel, and returns the contents of those that arrive."""
    packed = [_as_bytes(parcel) if parcel else b"" for parcel in parcels]
    sizes = torch.tensor(list(map(len, packed)), device=device)
    dist.all_to_all_single(arriving := torch.empty_like(sizes), sizes)
    sent = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8).to(device)
    dist.all_to_all_single(got := sent.new_empty(int(arriving.sum())), sent, arriving.tolist(), sizes.tolist())
    files = (io.BytesIO(x.numpy().tobytes()) for x in got.cpu().split(arriving.tolist()) if len(x))
    return [batch for file in files for batch in torch.load(file, got.device, weights_only=True)]


def balanced(batches: list[Any], device: torch.device) -> list[Any]:
    """This rank's micro-batches. All ranks must call it."""
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, list(map(_summary, batches)))
    summaries, start = list(itertools.chain(*everyones)), dist.get_rank() * len(batches)
    if None in summaries or len(set(map(len, everyones))) > 1 or len(batches) < 2:
        return batches
    hands = deal(summaries, len(everyones))
    longest = max(distinct_rows(summaries[i] for i in hand) for hand in hands)
    if longest > (1 - LEAST_GAIN) * max(map(distinct_rows, everyones)):
        return batches
    return _exchanged([[batches[i - start] for i in hand if 0 <= i - start < len(batches)] for hand in hands], device)
