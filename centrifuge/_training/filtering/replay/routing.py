"""Follows tokens through the indexing that deals them out to experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

INDEXING = {
    Tensor.__getitem__,
    Tensor.index_select,
    torch.index_select,
    Tensor.gather,
    torch.gather,
    Tensor.take_along_dim,
    torch.take_along_dim,
}


def _tensors(values: Any) -> list[Tensor]:
    found = []
    pending = [values]
    while pending:
        if isinstance(x := pending.pop(), (tuple, list)):
            pending += reversed(x)
        elif isinstance(x, Tensor):
            found.append(x)
    return found


class Routing:
    """Knows which tensors have left the tokens' order and, where it can, the token in each row.

    An expert may get exactly as many rows as there are tokens, so shapes alone cannot tell.
    """

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._sources: Any = {}
        self.has_begun = False

    def is_routed(self, x: Tensor) -> bool:
        return self.has_begun and x in self._sources

    def sources(self, x: Tensor) -> Tensor | None:
        return self._sources.get(x) if self.has_begun else None

    def note(self, func: Callable[..., Any], args: tuple[Any, ...], out: Any) -> None:
        if func in INDEXING and any(map(Tensor.dim, _tensors(args[1:]))):
            if not self.has_begun:
                self._sources = WeakIdKeyDictionary()
                self.has_begun = True
            self._sources[out] = self._picked(func, args)
        elif self._sources and (outputs := _tensors(out)) and any(map(self.is_routed, inputs := _tensors(args))):
            sources = self.sources(inputs[0])
            for x in outputs:
                same_rows = sources is not None and x.dim() == 2 and len(x) == len(sources)
                self._sources[x] = sources if same_rows else None

    def _picked(self, func: Callable[..., Any], args: tuple[Any, ...]) -> Tensor | None:
        x = args[0]
        index = args[-1]
        by_row = func is Tensor.__getitem__ or (func.__name__ == "index_select" and args[1] == 0)
        if not by_row or x.dim() != 2 or not isinstance(index, Tensor) or index.dim() != 1 or index.dtype == torch.bool:
            return None
        if not self.is_routed(x):
            return index if len(x) == self._tokens else None
        return None if (earlier := self.sources(x)) is None else earlier[index]
