"""Takes down the ATen ops of one replay and its backward, as a `Program` for that number of rows."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.private import TorchDispatchMode
from centrifuge._training.filtering.replay.plan.program import Given, NoPlan, Op, Program, View, operands
from centrifuge._training.ops.rows import Rows

aten = torch.ops.aten
_NO_WORK = private.UNSAFE_VIEW.default, aten.promote_types.default
_UNKNOWN = -1  # the buffer of a tensor from elsewhere, which is harmless unless a gradient depends on it


def gather(rows: Rows, x: Tensor) -> Tensor:
    return rows.gather(x)


def gather_contiguous(rows: Rows, x: Tensor) -> Tensor:
    """The same, where the trace saw a contiguous x, whose rows a fused kernel can load by itself."""
    return rows.gather(x)


def _on_a_copy(func: Callable[..., Tensor], x: Tensor, stride: Any, part: Any, *args: Any, **kwargs: Any) -> Tensor:
    """An op that works in place, on the `part` (shape, strides, offset) of x when that has this `stride`."""
    x = x.new_empty_strided(x.shape, stride).copy_(x)
    func(x.as_strided(*part), *args, **kwargs)
    return x


def _extent(x: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _fills_its_storage(x: Tensor) -> bool:
    return x.numel() == _extent(x) and x.nbytes == x.untyped_storage().nbytes()


class _Tracer(TorchDispatchMode):
    """Knows a tensor by its memory, so views leave no op behind. It holds all tensors, so no memory is reused."""

    def __init__(self, arguments: Sequence[Any], dense: Sequence[Tensor]) -> None:
        super().__init__()
        self.ops, self.held = list[Op](), list[Tensor]()
        self.places = {id(x): i for i, x in enumerate(arguments)}
        self.buffers = len(arguments)
        self.storages: dict[int, list[tuple[int, Tensor]]] = {}  # the buffers in each, and the whole of each buffer
        for i, x in enumerate(arguments):
            if isinstance(x, Tensor) and x.numel() == _extent(x) and not any(x is each for each in dense):
                self.storages.setdefault(id(x.untyped_storage()), []).append((i, x))
        self.outer = {id(x.untyped_storage()) for x in arguments if isinstance(x, Tensor)}

    def view(self, x: Tensor) -> View:
        if not x.numel():
            self.buffers += 1
            nothing = View(self.buffers - 1, tuple(x.shape), (0,) * x.dim(), 0, x.dtype, x.device)
            self.ops.append(
                Op(torch.zeros, (nothing.shape,), {"dtype": x.dtype, "device": x.device}, (nothing,), False)
            )
            return nothing
        start, stop = int(x.storage_offset()), x.storage_offset() + _extent(x)
        found = [
            (buffer, start - int(home.storage_offset()))
            for buffer, home in self.storages.get(id(x.untyped_storage()), ())
            if home.dtype == x.dtype and home.storage_offset() <= start < stop <= home.storage_offset() + home.numel()
        ]
        buffer, offset = found[0] if len(found) == 1 and not (x.is_conj() or x.is_neg()) else (_UNKNOWN, 0)
        return View(buffer, tuple(x.shape), x.stride(), offset, x.dtype, x.device)

    def _views(self, x: Any) -> Any:
        if isinstance(x, tuple | list):
            return tuple(map(self._views, x))
        if isinstance(x, dict):
            return {name: self._views(value) for name, value in x.items()}
        return self.view(x) if isinstance(x, Tensor) else x

    def _define(self, x: Tensor, buffer: int | None = None) -> View:
        if buffer is None:
            buffer, self.buffers = self.buffers, self.buffers + 1
        x = x.detach()  # as it may be reshaped in place
        self.held.append(x)
        self.storages[id(x.untyped_storage())] = [(buffer, x)]
        return self.view(x)

    def _add(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], out: Any) -> None:
        unpacks = isinstance(out, tuple | list)
        results = out if unpacks else [out]
        results = [None if isinstance(x, Tensor) and not x.numel() else x for x in results]  # `view` makes these anew
        if not all(x is None or (isinstance(x, Tensor) and x.numel() == _extent(x)) for x in results):
            raise NoPlan(f"it reads a tensor's values, or gets one with gaps, by {func}")
        self.ops.append(Op(func, args, kwargs, tuple(None if x is None else self._define(x) for x in results), unpacks))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        views, options, out = self._views(args), self._views(kwargs), func(*args, **kwargs)
        first = out[0] if isinstance(out, tuple | list) and out else out
        by_number = func is aten.index.Tensor and all(x.dtype != torch.bool for x in operands(views[1]))
        if torch.Tag.dynamic_output_shape in func.tags and not by_number:
            raise NoPlan(f"its sizes depend on a tensor's values, by {func}")
        if torch.Tag.inplace_view in func.tags or func.is_view or func in _NO_WORK:
            return out
        if private.schema_of(func).is_mutable:
            if first is not args[0] or id(out.untyped_storage()) in self.outer:
                raise NoPlan(f"it changes a buffer or an argument in place, by {func}")
            if func is aten.copy_.default and _fills_its_storage(out) and args[1].shape == out.shape:
                self._add(private.TO_COPY.default, views[1:2], {"dtype": out.dtype, "device": out.device}, out)
            elif out.numel() and views[0].buffer != _UNKNOWN:
                ((_, whole),) = self.storages[id(out.untyped_storage())]
                self._add(
                    _on_a_copy, (func, self.view(whole), whole.stride(), views[0][1:4], *views[1:]), options, whole
                )
        elif func is aten.clone.default and self._is_whole(args[0], views[0]) and out.stride() == args[0].stride():
            self._define(out, views[0].buffer)  # no op changes a buffer, so none needs a copy
        else:
            self._add(func, views, options, out)
        return out

    def _is_whole(self, x: Tensor, view: View) -> bool:
        return view.buffer != _UNKNOWN and _fills_its_storage(x)

    def whole(self, func: Callable[..., Any], *args: Any) -> Any:
        """Calls `func` as one op. It gets the program's own arguments as they come."""
        with private.outside_dispatch_modes():
            views = tuple(Given(self.places[id(x)]) if id(x) in self.places else self._views(x) for x in args)
            if not all(isinstance(x, Given | View) or x is None for x in views):
                raise NoPlan(f"{func.__name__} takes something that changes from step to step")
            out = func(*args)
            if isinstance(out, tuple):  # each in a storage of its own
                out = tuple(x.clone(memory_format=torch.contiguous_format) for x in out)
            self._add(func, views, {}, out)
        return out


class _TracedRows(Rows):
    tracer: _Tracer
    untraced: Rows

    def gather(self, x: Tensor) -> Tensor:
        return self.tracer.whole(gather_contiguous if x.is_contiguous() else gather, self.untraced, x)

    def whole(self, func: Callable[..., Any], *args: Any) -> Any:
        return self.tracer.whole(func, self.untraced, *args)


def _needed(ops: list[Op], outputs: tuple[View, ...]) -> tuple[Op, ...]:
    live, kept = {x.buffer for x in outputs}, []
    filled = {op.args[1].buffer for op in ops if op.func is _on_a_copy}
    for op in reversed(ops):
        if any(x and x.buffer in live for x in op.results):
            func = op.args[0] if op.func is _on_a_copy else op.func
            unwritten = "empty" in func.__name__ and op.results[0] and op.results[0].buffer not in filled
            if unwritten or torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
                raise NoPlan(f"its gradient depends on {func}")
            live.update(x.buffer for x in operands(op))
            kept.append(op)
    if _UNKNOWN in live:
        raise NoPlan("its gradient depends on a tensor that it neither takes, holds nor computes")
    return tuple(reversed(kept))


def trace(backward: Callable[[Rows], Sequence[Tensor]], arguments: Sequence[Any], dense: Sequence[Tensor]) -> Program:
    """`backward` reads nothing but `arguments`, which are distinct objects, and begin with the rows.

    Those in `dense` have all rows of the batch, so only `Rows` may be given them.
    """
    tracer, rows = _Tracer(arguments, dense), copy.copy(arguments[0])
    rows.__class__, rows.tracer, rows.untraced = _TracedRows, tracer, arguments[0]
    with tracer:
        results = backward(rows)
    outputs = tuple(map(tracer.view, results))
    ops = _needed(tracer.ops, outputs)
    read = sorted({x.buffer for x in operands((ops, outputs)) if x.buffer < len(arguments)})
    return Program(tuple(tracer.view(arguments[i]) for i in read), ops, outputs)
