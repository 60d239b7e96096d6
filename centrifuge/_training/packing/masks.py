"""Reads transformers' attention masks into a `Visibility`, and refuses those that it cannot hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from centrifuge._hf.masks import ENTRIES_AT_ONCE, HIDDEN, DeferredMask
from centrifuge._training.ops.visibility import Visibility
from centrifuge._training.packing import mask_ranges
from centrifuge._training.packing.arguments import Unsupported

_UNSUPPORTED = (
    "Centrifuge supports causal masks with padding, packed documents, sliding windows and blocks that see each other. "
    "This mask is something else: it looks ahead otherwise, has gaps, differs by head or adds a bias. Pass a 2-D "
    "attention_mask or position_ids to a causal model, or call centrifuge.unpatch(model)."
)


class _WrongShape(Unsupported, ValueError):
    pass


class _Bounds(NamedTuple):
    """Each row's first and last visible key, as a `Visibility` has them."""

    first: Tensor | None = None
    last: Tensor | None = None


def _checked(first: Tensor, last: Tensor, has_fault: Tensor) -> _Bounds | None:
    """None if there is a fault, or the bounds are not those of documents, windows and blocks."""
    row = torch.arange(first.shape[1], device=first.device)
    faults = has_fault, (first.diff() < 0).any(), (last.diff() < 0).any(), (last.gather(1, last) != last).any()
    unsupported, restricts, widens = torch.stack((torch.stack(faults).any(), first.any(), (last > row).any())).tolist()
    return None if unsupported else _Bounds(first if restricts else None, last if widens else None)


def _from_entries(rows_of: Callable[[int, int], Tensor], batch: int, seq: int, real: Tensor | None) -> _Bounds:
    """Checks every entry, a band of rows at a time. That takes quadratic time."""
    band = max(1, ENTRIES_AT_ONCE // (batch * seq))
    ends = []
    faults = []
    for start in range(0, seq, band):
        mask = rows_of(start, min(start + band, seq))
        key = torch.arange(seq, device=mask.device, dtype=torch.int32)
        row = key[start : start + band]
        any_seen, first = mask.view(torch.uint8).max(-1)
        first = torch.where(any_seen > 0, first.int(), row)
        last = torch.where(any_seen > 0, seq - 1 - mask.flip(-1).view(torch.uint8).argmax(-1).int(), 0).maximum(row)
        expected = (first[..., None] <= key) & (key <= last[..., None])
        faults.append((mask != (expected if real is None else expected & real[:, None])).any())
        ends.append(torch.stack((first, last)))
    first, last = torch.cat(ends, 2).long()
    bounds = _checked(first, last, torch.stack(faults).any())
    if bounds is None:
        raise Unsupported(_UNSUPPORTED)
    return bounds


def _from_ranges(function: Any, batch: int, seq: int, device: torch.device) -> _Bounds | None:
    """None where only the mask's entries can tell."""
    ranges = mask_ranges.of_function(function, batch, seq, device)
    if ranges is None:
        return None
    row = torch.arange(seq, device=device)
    sees_itself = (ranges.start <= row) & (row < ranges.stop)
    return _checked(ranges.start, (ranges.stop - 1).maximum(row), ~(ranges.is_exact & sees_itself).all())


def _padding(real: Tensor | None, assumes_padding: bool = False) -> Tensor | None:
    """To see that a mask has no padding, the host must wait for the device."""
    return None if real is None or (not assumes_padding and real.all()) else real.clone()


class Padding(NamedTuple):
    """A model's own 2-D `attention_mask`."""

    real: Tensor


def is_for_cross_attention(mask: object) -> bool:
    """A decoder that can have an encoder builds one even without."""
    return isinstance(mask, DeferredMask) and mask.arguments["mask_function"] is bidirectional_mask_function


def read(mask: object, batch: int, seq: int, *, assumes_padding: bool = False) -> Visibility:
    if mask is None:
        return Visibility()
    if isinstance(mask, Padding):
        return Visibility(None, _padding(mask.real.bool(), assumes_padding))
    if not isinstance(mask, DeferredMask):
        return _from_tensor(mask, batch, seq)
    first, last = bounds_of_function(**mask.arguments)
    return Visibility(first, _padding(mask.arguments["attention_mask"], assumes_padding), last)


def bounds_of_function(
    batch_size: int, q_length: int, kv_length: int, mask_function: Any, attention_mask: Tensor | None, **options: Any
) -> _Bounds:
    """Takes the arguments of an `AttentionMaskInterface` function."""
    if attention_mask is not None and attention_mask.shape != (batch_size, q_length):
        raise _WrongShape(f"attention_mask must have shape {[batch_size, q_length]}; got {list(attention_mask.shape)}")
    if q_length != kv_length:
        raise Unsupported(_UNSUPPORTED)
    if mask_function is causal_mask_function:
        return _Bounds()
    use_vmap = options.get("use_vmap", False)  # for a function that takes one index at a time
    if not use_vmap and (bounds := _from_ranges(mask_function, batch_size, q_length, options["device"])) is not None:
        return bounds

    def rows_of(start: int, stop: int) -> Tensor:
        band = sdpa_mask(
            batch_size=batch_size,
            q_length=stop - start,
            kv_length=kv_length,
            q_offset=start,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=options["device"],
        )
        assert band is not None
        return band[:, 0]

    return _from_entries(rows_of, batch_size, q_length, None)


def _from_tensor(mask: object, batch: int, seq: int) -> Visibility:
    """A mask that the caller built, boolean or additive."""
    if isinstance(mask, Tensor) and mask.dim() == 2:
        mask = mask[None, None]
    if not isinstance(mask, Tensor) or mask.shape not in ((1, 1, seq, seq), (batch, 1, seq, seq)) or mask.requires_grad:
        raise Unsupported(_UNSUPPORTED)
    if mask.dtype != torch.bool:
        if not ((mask == 0) | (mask <= HIDDEN)).all():
            raise Unsupported(_UNSUPPORTED)
        mask = mask == 0
    visible = mask[:, 0].expand(batch, seq, seq)
    real = visible.diagonal(dim1=1, dim2=2)
    first, last = _from_entries(lambda start, stop: visible[:, start:stop], batch, seq, real)
    return Visibility(first, _padding(real), last)


def with_documents(visibility: Visibility, boundaries: Tensor, batch: int, seq: int) -> Visibility:
    """Adds flash-attn's `cu_seq_lens`, the documents' boundaries in the flattened batch."""
    row = torch.arange(batch * seq, device=boundaries.device)
    starts = boundaries.long()[torch.searchsorted(boundaries.long(), row, right=True) - 1]
    first = (starts - (row - row % seq)).clamp(min=0).view(batch, seq)
    if visibility.first is not None:
        first = torch.maximum(first.to(visibility.first.device), visibility.first)
    if visibility.last is not None:
        raise Unsupported(_UNSUPPORTED)
    return Visibility(first, visibility.key_mask)
