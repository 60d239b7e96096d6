"""How much attention each row receives from the rows with a loss. A prompt's gradient comes by that way alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows
from centrifuge._training.packing.rows import Packing

_MOST_LAYERS = 8  # evenly spread
_QUERIES, _WIDEST_STRIDE = 512, 8  # a longer sequence is sampled, as attention's cost grows with its square


class _Layer(NamedTuple):
    attention: Attention
    packing: Packing
    rows: Rows
    q: Tensor
    k: Tensor
    lse: Tensor


class Received:
    """Holds some layers' queries from the forward pass until the losses are known."""

    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._seen = 0
        self._every = 1
        self._found: Tensor | None = None

    def _sampled(self, like: Tensor, seq: int, backend: str) -> Rows:
        batch, length = like.shape[:2]
        stride = min(max(seq // _QUERIES, 1), _WIDEST_STRIDE)
        for layer in self._layers:
            if (layer.rows.keep.shape, layer.q.device) == ((batch, length), like.device):
                return layer.rows
        keep = torch.arange(length, device=like.device) % stride == 0
        return Rows(keep.expand(batch, -1), backend, batch * -(-length // stride))

    def note(self, attention: Attention, saved: Saved, packing: Packing, seq: int, backend: str) -> None:
        if self._seen % self._every == 0 and len(self._layers) == _MOST_LAYERS:
            self._layers = self._layers[::2]
            self._every = 2 * self._every
        if self._seen % self._every == 0:
            rows = self._sampled(saved.q, seq, backend)
            whole = rows.count == rows.keep.numel()
            q, lse = (x.flatten(0, 1) if whole else rows.gather(x) for x in (saved.q, saved.lse))
            self._layers.append(_Layer(attention, packing, rows, q, saved.k, lse))
        self._seen += 1

    @torch.no_grad()
    def __call__(self, weight: Tensor) -> Tensor | None:
        """[batch, seq], as `weight` is for the queries. A mean of square roots, so that no one head decides."""
        while self._layers:
            attention, packing, rows, q, k, lse = self._layers.pop()
            own = weight.float().to(rows.keep.device)
            own = packing.take(packing.on(own.device).summed(own))
            roots = attention.received(rows, q, k, lse, rows.gather(own)).nan_to_num().clamp(min=0).sqrt().mean(-1)
            roots = packing.expand(roots).to(weight.device)
            self._found = roots if self._found is None else self._found + roots
        return None if self._found is None else self._found.square()
