"""One fused kernel: some results of ops that work within each row, as a list of nodes.

A column counts a row's elements in the order in which they lie in memory. For each of its results' columns, the
kernel loads what that needs, from the records of all rows if need be. Values are fp32, and are rounded to its dtype
after each op, as PyTorch rounds them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from centrifuge._training.filtering.replay.plan.formulas import FORMULAS, POWERS, Value
from centrifuge._training.filtering.replay.plan.program import ROWS, Op, PerRow, Size, View, operands
from centrifuge._training.filtering.replay.plan.trace import gather_contiguous

aten = torch.ops.aten
FLOATS = torch.float32, torch.bfloat16, torch.float16
_SUMS = aten.sum.dim_IntList, aten.mean.dim
_OTHERS = aten.cat.default, aten.slice_backward.default, gather_contiguous, *_SUMS
_WIDEST_SUM = 16384


class Unfusable(Exception):
    """Raised for a buffer that must be stored, as its op needs other rows of it, or many other columns."""

    def __init__(self, buffer: int) -> None:
        self.buffer = buffer


@dataclass(frozen=True, eq=False)
class Index:
    """A whole number for each column: its name, its formula in `column` and earlier indices, and its values."""

    name: str
    formula: str
    values: numpy.ndarray


class Access(NamedTuple):
    """Element `row * row_stride + inner + n * outer` of a result, of a stored buffer, or of an argument to gather."""

    kind: str
    number: int
    dtype: torch.dtype
    row_stride: int
    inner: Index
    outer: Index


class Node(NamedTuple):
    op: str
    operands: tuple[int, ...] = ()
    detail: Any = None


Place = dict[int, Index]  # along each axis, counted from the end, except that of the rows and those of size 1


def _in_one_row(size: Size) -> int:
    return size.times if isinstance(size, PerRow) else size


def width(x: View) -> int:
    return math.prod(map(_in_one_row, x.shape))


def _row_axes(x: View) -> list[int]:
    """Counted from the end, as broadcasting does."""
    return [axis - len(x.shape) for axis, size in enumerate(x.shape) if isinstance(size, PerRow)]


def _row_stride(x: View) -> int:
    return sum(_in_one_row(x.stride[axis]) for axis in _row_axes(x))


def is_fusable(op: Op) -> bool:
    out, func = op.results[0], getattr(op.func, "overloadpacket", None)
    if out is None or (func not in FORMULAS and op.func not in _OTHERS) or len(rows := _row_axes(out)) != 1:
        return False
    for x in (out, *operands(op)):
        plain_rows = _row_axes(x) == rows and x.shape[rows[0]] == ROWS and isinstance(x.stride[rows[0]], int)
        if x.dtype not in (*FLOATS, torch.bool) or x.device != out.device or (_row_axes(x) and not plain_rows):
            return False
    if op.func is gather_contiguous or out.dtype == torch.bool:
        return op.func is gather_contiguous
    if func in FORMULAS:
        numbers = (x for x in (*op.args, op.kwargs.get("alpha", 1)) if not isinstance(x, View))
        finite = all(isinstance(x, int | float) and math.isfinite(x) for x in numbers)
        return finite and "rounding_mode" not in op.kwargs and (func is not aten.pow or op.args[1] in POWERS)
    if op.func is aten.slice_backward.default:
        return isinstance(op.args[3], int) and op.args[3] >= 0 and op.args[5] == 1
    return op.func not in _SUMS or (op.args[2:] == (True,) and len(op.args[1] or ()) == 1)


class Kernel:
    def __init__(self, results: list[View], lazy: dict[int, Op], homes: dict[int, View]) -> None:
        """`lazy` has the op behind each buffer that is not stored."""
        self.results, self.width, self._lazy, self._homes = results, width(results[0]), lazy, homes
        self.loads: list[int] = []  # buffers
        self.gathers: list[int] = []  # arguments of the program
        self._nodes: dict[Node, int] = {}
        self._values: dict[tuple[int, Index], Value] = {}
        self._indices: dict[bytes, Index] = {}
        every = numpy.arange(self.width)
        self._zero, self._column = self._index("0 * column", 0 * every), self._index("column", every)
        for i, x in enumerate(results):
            access = self._access("result", i, x, self._place(x, self._column))
            self._make("store", self._value(x.buffer, self._column), detail=access)
        self.indices, self.nodes = list(self._indices.values()), self._needed()

    def _needed(self) -> dict[int, Node]:
        live: set[int] = set()
        for node, number in reversed(self._nodes.items()):
            if node.op == "store" or number in live:
                live.update((number, *node.operands))
        return {number: node for node, number in self._nodes.items() if number in live}

    def _make(self, op: str, *given: Value | float, detail: Any = None) -> Value:
        values = [x if isinstance(x, Value) else self._make("constant", detail=float(x)) for x in given]
        node = Node(op, tuple(x.node for x in values), detail)
        return Value(self._nodes.setdefault(node, len(self._nodes)), self._make)

    def _index(self, formula: str, values: numpy.ndarray) -> Index:
        """Most views undo each other, which the values show more easily than the formulas."""
        return self._indices.setdefault(values.tobytes(), Index(f"i{len(self._indices)}", formula, values))

    def _place(self, home: View, column: Index) -> Place:
        place = {}
        for axis in range(-len(home.shape), 0):
            if isinstance(size := home.shape[axis], int) and size > 1:
                stride = _in_one_row(home.stride[axis])
                place[axis] = self._index(f"{column.name} // {stride} % {size}", column.values // stride % size)
        return place

    def _offset(self, x: View, place: Place, kind: Any) -> Index:
        """The part of an element's offset that comes from the strides of this kind."""
        start = _in_one_row(x.offset) if isinstance(x.offset, kind) else 0
        axes = [axis for axis in place if -axis <= len(x.shape) and x.shape[axis] != 1]
        terms = [(place[axis], _in_one_row(x.stride[axis])) for axis in axes if isinstance(x.stride[axis], kind)]
        parts = [
            i.name if factor == 1 else f"{i.name} * {factor}" for i, factor in terms or [(self._zero, 1)] if factor
        ]
        formula = " + ".join(parts + [str(start)] * bool(start)) if parts else f"{self._zero.name} + {start}"
        return self._index(formula, sum((i.values * factor for i, factor in terms), self._zero.values + start))

    def _access(self, kind: str, number: int, x: View, place: Place) -> Access:
        return Access(
            kind, number, x.dtype, _row_stride(x), self._offset(x, place, int), self._offset(x, place, PerRow)
        )

    def _operand(self, x: View, place: Place) -> Value:
        if x.buffer not in self._lazy:
            self.loads += [] if x.buffer in self.loads else [x.buffer]
            return self._make("load", detail=self._access("stored", self.loads.index(x.buffer), x, place))
        stride = _row_stride(self._homes[x.buffer])
        if _row_stride(x) != stride or self._offset(x, place, int).values.max() >= stride:
            raise Unfusable(x.buffer)
        return self._value(x.buffer, self._offset(x, place, int | PerRow))

    def _value(self, buffer: int, column: Index) -> Value:
        if (buffer, column) not in self._values:
            self._values[buffer, column] = self._compute(self._lazy[buffer], self._homes[buffer], column)
        return self._values[buffer, column]

    def _compute(self, op: Op, out: View, column: Index) -> Value:
        if op.func is gather_contiguous:
            given = op.args[1].place
            self.gathers += [] if given in self.gathers else [given]
            access = Access("gathered", self.gathers.index(given), out.dtype, width(out), column, self._zero)
            return self._make("load", detail=access)
        place = self._place(out, column)
        if op.func is aten.cat.default:
            return self._pieces(out, place, op.args[0], op.args[1] if len(op.args) > 1 else 0, 0)
        if op.func is aten.slice_backward.default:
            return self._pieces(out, place, op.args[:1], op.args[2], op.args[3])
        if op.func in _SUMS:
            value = self._sum(op, out, place, column)
        else:
            values = (self._operand(x, place) if isinstance(x, View) else x for x in op.args)
            value = FORMULAS[op.func.overloadpacket](*values, **op.kwargs)  # type: ignore[attr-defined]
        return value if out.dtype == torch.float32 else self._make("round", value, detail=out.dtype)

    def _pieces(self, out: View, place: Place, pieces: tuple[View, ...], axis: int, start: int) -> Value:
        """Side by side along an axis from `start` on, and zeros around them. Indices wrap, so loads need no mask."""
        axis, value = axis % len(out.shape) - len(out.shape), self._make("constant", detail=0.0)
        if axis not in place:
            raise Unfusable(out.buffer)
        at = place[axis]
        for x in pieces:
            if not (size := _in_one_row(x.shape[axis])):
                continue
            wrapped = self._index(f"({at.name} + {-start % size}) % {size}", (at.values - start) % size)
            within = self._make("within", detail=(at, start, start + size))
            value, start = within.then("select", self._operand(x, place | {axis: wrapped}), value), start + size
        return value

    def _sum(self, op: Op, out: View, place: Place, column: Index) -> Value:
        """Each run of `size` columns must need one sum, so that together they can load its terms."""
        x, (axis,), _ = op.args
        axis = axis % len(x.shape) - len(x.shape)
        size = x.shape[axis]
        fits = (size == self.width or (size.bit_count() == 1 and self.width % size == 0)) and size <= _WIDEST_SUM
        if not fits or numpy.ptp(column.values.reshape(-1, size), 1).any():
            raise Unfusable(out.buffer)
        term = self._operand(x, place | {axis: self._index(f"column % {size}", self._column.values % size)})
        total = self._make("sum", term, detail=size)
        return total / size if op.func is aten.mean.dim else total
