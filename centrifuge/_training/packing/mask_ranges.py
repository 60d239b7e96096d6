"""Finds the keys that each query sees under one of transformers' mask functions, without making the mask.

A mask function is called on indices that broadcast. All that it works out from the queries alone, or from the keys
alone, is computed. Where it compares the two, it gets a `_Mask` in the place of a [queries, keys] tensor. Each `_Mask`
can narrow a range of keys for every query, by a search in sorted values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._training.packing.arguments import tensors_in

_QUERIES, _KEYS = 2, 3  # their axes in a mask
_LARGEST = 2**30  # of the values that are compared, so that a value and a position fit into 64 bits
_MIRRORED = {"eq": "eq", "le": "ge", "lt": "gt", "ge": "le", "gt": "lt"}


class Ranges(NamedTuple):
    """Each is [batch, seq]. A query sees no key outside `start <= key < stop`; and all inside, where `is_exact`."""

    start: Tensor
    stop: Tensor
    is_exact: Tensor

    @property
    def is_empty(self) -> Tensor:
        return self.stop <= self.start


class _Unknown(Exception):
    """The function does something else with queries and keys than to compare them."""


class _Mask:
    device = None  # transformers moves each part of a mask to the device of the others

    def within(self, start: Tensor, stop: Tensor) -> Ranges:
        """Those of these keys that each query sees."""
        raise NotImplementedError

    def to(self, device: torch.device | None) -> "_Mask":
        return self

    def __eq__(self, other: object) -> bool:
        raise _Unknown

    def __bool__(self) -> bool:
        raise _Unknown

    def __and__(self, other: object) -> "_Mask":
        return _Both(self, _as_mask(other))

    def __rand__(self, other: object) -> "_Mask":
        return _Both(_as_mask(other), self)

    def __or__(self, other: object) -> "_Mask":
        return _Either(self, _as_mask(other))

    __ror__ = __or__


def _spread(x: Tensor, like: Tensor) -> Tensor:
    """From the layout of a mask, with one long axis, to [batch, seq]."""
    return (x[:, 0].flatten(1) if x.dim() else x).long().expand_as(like).contiguous()


@dataclass(eq=False)
class _OfQueries(_Mask):
    sees: Tensor

    def within(self, start: Tensor, stop: Tensor) -> Ranges:
        sees = _spread(self.sees, start).bool()
        return Ranges(start, stop.where(sees, start), torch.ones_like(sees))


@dataclass(eq=False)
class _Comparison(_Mask):
    """A key's value, a relation such as "le", and a query's value."""

    of_keys: Tensor
    relation: str
    of_queries: Tensor

    def within(self, start: Tensor, stop: Tensor) -> Ranges:
        values = _spread(self.of_keys, start)
        wanted = _spread(self.of_queries, start)
        narrow = self._equal if self.relation == "eq" else self._ordered
        found = narrow(values, wanted, start, stop)
        fits = values.abs().maximum(wanted.abs()).amax() < _LARGEST
        return Ranges(found.start.where(fits, start), found.stop.where(fits, stop), found.is_exact & fits)

    def _equal(self, values: Tensor, wanted: Tensor, start: Tensor, stop: Tensor) -> Ranges:
        """In the order of their values, and then of their positions, those keys follow each other."""
        seq = values.shape[1]
        ranks, order = (values * seq + torch.arange(seq, device=values.device)).sort(1)
        begin = torch.searchsorted(ranks, wanted * seq + start)
        count = (torch.searchsorted(ranks, wanted * seq + stop) - begin).clamp(min=0)
        first = order.gather(1, begin.clamp(max=seq - 1)).where(count > 0, start)
        end = (order.gather(1, (begin + count - 1).clamp(0, seq - 1)) + 1).where(count > 0, start)
        return Ranges(first, end, end - first == count)

    def _ordered(self, values: Tensor, wanted: Tensor, start: Tensor, stop: Tensor) -> Ranges:
        """Exact where the keys' values never fall within the range, as positions do not within a document."""
        last = values.shape[1] - 1
        runs = 2 * _LARGEST * (values.diff(prepend=values[:, :1]) < 0).cumsum(1)
        run = runs.gather(1, start.clamp(max=last))
        is_exact = run == runs.gather(1, (stop - 1).clamp(0, last))
        edge = torch.searchsorted(runs + values, run + wanted, right=self.relation in ("le", "gt")).clamp(start, stop)
        if self.relation in ("le", "lt"):
            return Ranges(start, edge.where(is_exact, stop), is_exact)
        return Ranges(edge.where(is_exact, start), stop, is_exact)


@dataclass(eq=False)
class _Both(_Mask):
    first: _Mask
    second: _Mask

    def within(self, start: Tensor, stop: Tensor) -> Ranges:
        """The second comes first, as transformers adds the documents last."""
        outer = self.second.within(start, stop)
        inner = self.first.within(outer.start, outer.stop)
        return inner._replace(is_exact=(outer.is_exact & inner.is_exact) | inner.is_empty)


@dataclass(eq=False)
class _Either(_Mask):
    first: _Mask
    second: _Mask

    def within(self, start: Tensor, stop: Tensor) -> Ranges:
        a = self.first.within(start, stop)
        b = self.second.within(start, stop)
        a, b = _or_else(a, b), _or_else(b, a)
        touch = (a.start <= b.stop) & (b.start <= a.stop)
        return Ranges(a.start.minimum(b.start), a.stop.maximum(b.stop), a.is_exact & b.is_exact & touch)


def _or_else(ranges: Ranges, others: Ranges) -> Ranges:
    """The others, in the place of those that are empty."""
    return Ranges(*(torch.where(ranges.is_empty, other, own) for own, other in zip(ranges, others, strict=True)))


def _varies(x: Tensor, axis: int) -> bool:
    return x.dim() == 4 and x.shape[axis] > 1


def _is_plain(x: object) -> bool:
    """Whether it is a tensor of whole numbers in the layout of a mask, and the same for all heads."""
    if not isinstance(x, Tensor) or x.is_floating_point():
        return False
    return x.dim() == 0 or (x.dim() == 4 and x.shape[1] == 1 and not (_varies(x, _QUERIES) and _varies(x, _KEYS)))


def _as_mask(x: Any) -> _Mask:
    if isinstance(x, _Mask):
        return x
    if not _is_plain(x) or x.dtype != torch.bool:
        raise _Unknown
    return _Comparison(x, "eq", x.new_ones(())) if _varies(x, _KEYS) else _OfQueries(x)


class _Tracing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensors_in((args, kwargs))
        if not all(any(_varies(x, axis) for x in tensors) for axis in (_QUERIES, _KEYS)):
            return func(*args, **(kwargs or {}))
        relation = func.__name__.strip("_")
        if relation in ("and", "or"):
            return (_Both if relation == "and" else _Either)(*map(_as_mask, args))
        if relation not in _MIRRORED or kwargs or len(args) != 2 or not all(map(_is_plain, args)):
            raise _Unknown
        left, right = args
        if _varies(left, _KEYS):
            return _Comparison(left, relation, right)
        return _Comparison(right, _MIRRORED[relation], left)


def of_function(function: Callable[..., Any], batch: int, seq: int, device: torch.device) -> Ranges | None:
    """None for a function that does more than to compare, and to combine that by `&` and `|`."""
    position = torch.arange(seq, device=device)
    sequence = torch.arange(batch, device=device).view(-1, 1, 1, 1)
    head = position.new_zeros(1, 1, 1, 1)
    try:
        with _Tracing():
            traced = function(sequence, head, position.view(1, 1, -1, 1), position.view(1, 1, 1, -1))
        mask = _as_mask(traced)
    except (_Unknown, TypeError, AttributeError):  # the last two come from any other op on a `_Mask`
        return None
    start = position.new_zeros(batch, seq)
    return mask.within(start, start + seq)
