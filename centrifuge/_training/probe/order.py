"""Finds out whether the rows inside a module stay in the tokens' order.

A filtered backward takes a product's recorded rows by their place. A module that moves its rows, and moves them back
before it returns, would get other tokens' results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._runtime.sharding import local
from centrifuge._training.layers.routing import INDEXING, Routing

# The names of the ops whose results are recorded, and the place of the argument that has a row for each token.
_RECORDED = {"addmm": 1} | dict.fromkeys(("linear", "mm", "matmul", "__matmul__", "dropout", "topk"), 0)
_COLUMNS = 64  # enough to tell two rows apart


class Operand(NamedTuple):
    rows: Tensor  # [tokens, some columns]
    is_routed: bool  # a tape that sees all ops knows that these rows have moved


class Operands(TorchFunctionMode):
    """Notes what the recorded ops are given, in one call on rows of this `shape`."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.found: list[Operand] = []
        self._shape = shape
        self._routing = Routing(shape.numel())

    def _note(self, x: Tensor) -> None:
        count = self._shape.numel()
        rows = local(x.detach())
        has_batch_shape = rows.dim() > 2 and rows.shape[:2] == self._shape
        if rows.numel() and (has_batch_shape or (rows.dim() > 1 and len(rows) == count)):
            rows = rows.reshape(count, -1)
            columns = rows[:, :: max(rows.shape[1] // _COLUMNS, 1)].to(torch.float32, copy=True)
            self.found.append(Operand(columns, not has_batch_shape and self._routing.is_routed(x)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        place = _RECORDED.get(getattr(func, "__name__", ""))
        if place is not None:
            x = args[place] if place < len(args) else kwargs.get("input")
            if isinstance(x, Tensor):
                self._note(x)
        out = func(*args, **kwargs)
        if self._routing.has_begun or func in INDEXING:
            self._routing.note(func, args, kwargs, out)
        return out


def follow_the_tokens(whole: list[Tensor], subset: list[Tensor], chosen: Tensor, bound: float) -> bool:
    """Whether the operands in a call on the `chosen` rows are those rows of the operands in the `whole` call."""
    if [x.shape for x in whole] != [x.shape for x in subset]:
        return False
    for before, found in zip(whole, subset, strict=True):
        wanted = before[chosen.to(before.device)]
        differs = ((found - wanted).norm(dim=1) > bound * wanted.norm(dim=1)).any()
        if differs and not torch.equal(before, found):  # or else it is a constant with as many rows
            return False
    return True
