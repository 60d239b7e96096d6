"""Finds the masks among a layer's arguments, and reads each one once in a pass."""

from typing import Any

from torch import Tensor

from centrifuge._hf.masks import Attending, DeferredMask
from centrifuge._training.ops.visibility import Visibility
from centrifuge._training.packing import masks
from centrifuge._training.packing.arguments import Unsupported
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.request import Request


def is_square(x: object, seq: int) -> bool:
    """Whether it has the shape of a mask."""
    return isinstance(x, Tensor) and type(x) is not LazyBatch and x.dim() in (2, 4) and x.shape[-2:] == (seq, seq)


class MaskReader:
    """It holds each mask that it has seen, so that the mask's id stays its own."""

    def __init__(self, layout: Layout, request: Request) -> None:
        self._layout = layout
        self._read_before = request.read_masks
        self._shape_before = request.shape
        self._assumes_padding = request.has_prefix_cache  # such a pass gains nothing from a mask with none
        self._boundaries = [request.boundaries.places]
        if request.boundaries.reads_cu_seq_lens:
            self._boundaries.insert(0, request.kwargs.get("cu_seq_lens_q"))
        self._readable: dict[int, tuple[object, Visibility]] = {}
        self._unreadable: dict[int, tuple[object, Unsupported]] = {}

    def visibility(self, mask: object) -> Visibility:
        """Raises `Unsupported` for a mask that our kernels cannot follow."""
        if id(mask) not in self._readable:
            self._readable[id(mask)] = mask, self._read(mask)
        return self._readable[id(mask)][1]

    def _read(self, mask: object) -> Visibility:
        layout = self._layout
        if id(mask) in self._read_before and layout.shape == self._shape_before:
            found = self._read_before[id(mask)]
        else:
            found = masks.read(mask, *layout.shape, assumes_padding=self._assumes_padding)
        found = found.to(layout.device)
        for boundaries in self._boundaries:
            if boundaries is not None:
                found = masks.with_documents(found, boundaries.to(layout.device), *layout.shape)
        return found

    def _is_readable(self, mask: object) -> bool:
        if id(mask) in self._unreadable:
            return False
        try:
            self.visibility(mask)
        except Unsupported as reason:
            self._unreadable[id(mask)] = mask, reason.with_traceback(None)
            return False
        return True

    def among(self, leaves: list[Any]) -> dict[int, object]:
        """The readable masks, by their places. The first leaf is the hidden states."""
        found: dict[int, object] = {}
        for place, leaf in enumerate(leaves):
            mask = leaf.original if isinstance(leaf, Attending) else leaf
            if isinstance(mask, DeferredMask):
                is_candidate = not (found and masks.is_for_cross_attention(mask))
            else:
                is_candidate = place > 0 and is_square(mask, self._layout.shape[1])
            if is_candidate and self._is_readable(mask):
                found[place] = mask
        return found

    def first_failure(self) -> Unsupported | None:
        """Why the first unreadable mask was so."""
        return next((reason for _, reason in self._unreadable.values()), None)
