"""Follows tokens through the indexing that deals them out to experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from centrifuge._runtime import private


def _ops(*names: str) -> set[Callable[..., Any]]:
    """Each as a function, as a method, and in place."""
    places = [(owner, name + suffix) for name in names for owner in (torch, Tensor) for suffix in ("", "_")]
    return {getattr(*place) for place in places if hasattr(*place)}


_GATHERS = {Tensor.__getitem__, F.embedding, *_ops("index_select", "gather", "take_along_dim", "take")}
_PUTS = {Tensor.__setitem__, *_ops("index_put")}
_SCATTERS = _ops("index_copy", "index_add", "index_reduce", "scatter", "scatter_add", "scatter_reduce")
_FLIPS = _ops("flip", "flipud", "roll")
_OVERWRITES = {Tensor.__setitem__, Tensor.copy_}
INDEXING = _GATHERS | _PUTS | _SCATTERS | _FLIPS


def _tensors(values: Any) -> list[Tensor]:
    found = []
    pending = [values]
    while pending:
        if isinstance(x := pending.pop(), (tuple, list)):
            pending += reversed(x)
        elif isinstance(x, Tensor):
            found.append(x)
    return found


def _reorders(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an op of `INDEXING` may put rows in another order."""
    if func in _FLIPS:
        return (args[0] if args else kwargs["input"]).dim() == 2
    if func in _PUTS:
        return any(map(Tensor.dim, _tensors((args[1:2], kwargs.get("indices")))))
    if func in _SCATTERS:  # along the last axis, a router only spreads each token's scores
        x = args[0] if args else kwargs["input"]
        dim = kwargs["dim"] if "dim" in kwargs else args[1]
        return x.dim() > 1 and dim not in (-1, x.dim() - 1)
    return any(map(Tensor.dim, _tensors((args[1:], *kwargs.values()))))


class Routing:
    """Knows which tensors have left the tokens' order and, where it can, the token in each row.

    An expert may get exactly as many rows as there are tokens, so shapes alone cannot tell.
    """

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._sources: Any = {}
        self.has_begun = False

    def is_routed(self, x: Tensor) -> bool:
        return self.has_begun and (x in self._sources or self._is_view_of_routed(x))

    def _is_view_of_routed(self, x: Tensor) -> bool:
        """The view may have been taken before its base was filled."""
        base = private.base_of(x)
        return base is not None and base in self._sources

    def sources(self, x: Tensor) -> Tensor | None:
        return self._sources.get(x) if self.has_begun else None

    def note(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        reorders = func in INDEXING and _reorders(func, args, kwargs)
        if reorders and not self.has_begun:
            self._sources = WeakIdKeyDictionary()
            self.has_begun = True
        outputs = _tensors(args[0] if func is Tensor.__setitem__ else out)
        if not (self.has_begun and outputs):
            return
        inputs = _tensors((args, *kwargs.values()))
        if reorders:
            sources = None if kwargs else self._picked(func, args)
        elif any(map(self.is_routed, inputs)):
            sources = None if func in _OVERWRITES else self.sources(inputs[0])
        else:
            return
        for x in outputs:
            same_rows = sources is not None and x.dim() == 2 and len(x) == len(sources)
            self._sources[x] = sources if same_rows else None
            is_in_place = any(x is given for given in inputs)
            if is_in_place and (base := private.base_of(x)) is not None:
                self._sources.setdefault(base, None)  # rows that are written into a view are in its base too

    def _picked(self, func: Callable[..., Any], args: tuple[Any, ...]) -> Tensor | None:
        x = args[0]
        index = args[-1]
        by_row = func is Tensor.__getitem__ or (func.__name__ == "index_select" and args[1] == 0)
        if not by_row or x.dim() != 2 or not isinstance(index, Tensor) or index.dim() != 1 or index.dtype == torch.bool:
            return None
        if not self.is_routed(x):
            return index if len(x) == self._tokens else None
        return None if (earlier := self.sources(x)) is None else earlier[index]
