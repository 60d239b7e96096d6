"""A backward pass as ops on strided views of buffers, for any number of kept rows. No op changes a buffer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class NoPlan(Exception):
    """Why a layer's backward must be replayed each time."""


@dataclass(frozen=True)
class PerRow:
    """A size that is a multiple of the number of kept rows."""

    times: int


ROWS = PerRow(1)
Size = int | PerRow


class View(NamedTuple):
    buffer: int
    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype
    device: torch.device


class Given(NamedTuple):
    """One of the program's arguments, as it comes: a tensor with all rows, say, whose size the program never sees."""

    place: int


class Op(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]  # each is the whole of a new buffer
    unpacks: bool  # `func` returns a sequence


class Program(NamedTuple):
    """Argument 0 is the `Rows`. Buffer i is argument i, as far as they go."""

    inputs: tuple[View, ...]
    ops: tuple[Op, ...]
    outputs: tuple[View, ...]

    def homes(self) -> dict[int, View]:
        """The whole of each buffer."""
        return {x.buffer: x for x in (*self.inputs, *(x for op in self.ops for x in op.results if x))}


def operands(x: Any) -> Iterator[View]:
    if isinstance(x, View):
        yield x
    elif isinstance(x, Op):
        yield from operands((x.args, x.kwargs))
    elif isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from operands(item)


def source_of(size: Size) -> str:
    """The size as Python or Triton source, where `n` is the number of kept rows."""
    return f"{size.times} * n" if isinstance(size, PerRow) else str(size)


def generalize(a: Any, b: Any, counts: tuple[int, int]) -> Any:
    """What two traces, made with these numbers of rows, have in common."""
    if type(a) is type(b):
        if type(a) is int and a != b and a % counts[0] == 0 and a * counts[1] == b * counts[0]:
            return PerRow(a // counts[0])
        if isinstance(a, dict) and a.keys() == b.keys():
            return {name: generalize(x, b[name], counts) for name, x in a.items()}
        if isinstance(a, tuple | list) and len(a) == len(b):
            items = [generalize(x, y, counts) for x, y in zip(a, b, strict=True)]
            return type(a)(*items) if hasattr(a, "_fields") else tuple(items)
        if a == b:
            return a
    raise NoPlan("its operations depend on the number of rows")
