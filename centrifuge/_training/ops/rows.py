"""The kept rows of a batch: moving them to a short dense tensor and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from centrifuge._runtime.private import backward_pass
from centrifuge._runtime.sharding import map_rows
from centrifuge._training.ops.gathering import by_triton, gather, takes_triton


class Rows:
    """Building one waits for the device, unless `count`, the number of kept rows, is given."""

    def __init__(self, keep: Tensor, backend: str, count: int | None = None) -> None:
        self.keep = keep.clone(memory_format=torch.contiguous_format)
        self.backend = backend
        self.count = int(keep.sum()) if count is None else count
        self.index = torch.nonzero_static(self.keep.flatten(), size=self.count)[:, 0].contiguous()
        self.derived: dict[object, Any] = {}  # what all layers can share, such as attention's spans

    def on(self, device: torch.device) -> Rows:
        if device == self.keep.device:
            return self
        if device not in self.derived:
            self.derived[device] = Rows(self.keep.to(device), self.backend, self.count)
        return self.derived[device]

    def gather(self, x: Tensor) -> Tensor:
        """[batch or 1, seq, ...] to [kept, ...]."""
        if x.shape[0] != self.keep.shape[0]:
            x = x.expand(self.keep.shape[0], *x.shape[1:])
        if type(x) is Tensor:
            return gather(x, self.index, self.backend)
        return map_rows(x, 2, lambda part: gather(part, self.index, self.backend))

    def scatter(self, x: Tensor) -> Tensor:
        """[kept, ...] to [batch, seq, ...], with zeros in the dropped rows."""
        return map_rows(x, 1, self._scatter)

    def _scatter(self, x: Tensor) -> Tensor:
        if x.numel() and takes_triton(flat := x.reshape(1, self.count, -1), self.backend):
            if "slots" not in self.derived:
                self.derived["slots"] = torch.where(self.keep.flatten(), self.keep.flatten().cumsum(0) - 1, -1)
            dense = by_triton(flat, self.derived["slots"])
        else:
            dense = x.new_zeros(self.keep.numel(), *x.shape[1:]).index_copy_(0, self.index, x)
        return dense.view(*self.keep.shape, *x.shape[1:])


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("The filtered backward has no second derivative: drop create_graph, or unpatch.")


def rows_of_mask(keep: Tensor, backend: str) -> Rows:
    """The rows in a mask of any shape."""
    return Rows(keep.reshape(-1, keep.shape[-1]) if keep.numel() and keep.dim() else keep.reshape(1, -1), backend)


def by_autograd(
    compute: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], seed: Tensor
) -> list[Any]:
    """Gradients that have a second derivative. Views keep an input from counting what another one passes on to it."""
    views = [x.view_as(x) if need else x for x, need in zip(inputs, needed, strict=False)]
    out = compute(*views)
    leaves = [x for x, need in zip(views, needed, strict=False) if need]
    found = iter(torch.autograd.grad(out, leaves, seed.to(out.dtype), create_graph=True))
    return [next(found) if need else None for need in needed]


_shared = WeakIdKeyDictionary()


def rows_in_backward(keep: Tensor, backend: str) -> Rows:
    """Ops that were given the same mask share its rows, and so one wait for the device."""
    key, rows = _shared.get(keep, (None, None))
    if key != (backward_pass(), backend):
        rows = rows_of_mask(keep, backend)
        _shared[keep] = (backward_pass(), backend), rows
    return rows
