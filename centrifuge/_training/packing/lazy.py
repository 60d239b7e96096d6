"""A layer's output, which stays packed unless something other than the next layer looks at it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._training.packing.arguments import mapped
from centrifuge._training.packing.hooks import any_foreign
from centrifuge._training.packing.rows import Expand, Packing

_METADATA = {
    *(getattr(Tensor, x).__get__ for x in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_cpu")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
}


class LazyBatch(Tensor):
    """Stands for `packing.expand(rows)`, which `expand` makes at the first use.

    It has a `grad_fn` of its own too, as an `autograd.Function` takes its inputs as they are.
    """

    rows: Tensor
    packing: Packing
    made: Tensor | None
    make: Callable[[], Tensor]
    before_reading: Callable[[], None] | None = None

    @staticmethod
    def of(rows: Tensor, packing: Packing, make: Callable[[], Tensor]) -> LazyBatch:
        lazy = _LazyExpand.apply(rows, packing.on(rows.device), True)
        vars(lazy).update(rows=rows, packing=packing, made=None, make=make)
        return lazy

    def materialize(self) -> Tensor:
        if self.before_reading is not None:
            self.before_reading()
        if self.made is None:
            with torch.inference_mode(False), torch.enable_grad():
                self.made = self.make()
        return self.made

    def _is_kept_by(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the call would return these values in this shape."""
        if func is Tensor.__getitem__:
            parts = args[0] if type(args[0]) is tuple else args
            return all(x is ... or (type(x) is slice and not x.start and x.stop is x.step is None) for x in parts)
        if func in (Tensor.view, Tensor.reshape) and not any(isinstance(x, torch.dtype) for x in args):
            return func(torch.empty(self.shape, device="meta"), *args, **kwargs).shape == self.shape
        if func in (Tensor.to, Tensor.contiguous):
            no_rows = self.rows[:, :0]
            return func(no_rows, *materialize(args), **kwargs) is no_rows
        return False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with private.without_subclasses():
                return func(*args, **(kwargs or {}))
        if func is Tensor.register_hook and not any_foreign(args[1:]):  # FSDP's must fire, whichever node is taken
            return args[0].rows.register_hook(args[1])
        if args and type(args[0]) is cls and args[0].made is None and args[0]._is_kept_by(func, args[1:], kwargs or {}):
            return args[0]
        return func(*materialize(args), **materialize(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Below autograd, so the values made here must not be kept."""
        args, kwargs = pytree.tree_map_only(cls, _values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _values(x: LazyBatch) -> Tensor:
    return x.packing.expand(x.rows.detach()) if x.made is None else x.made.detach()


class _LazyExpand(Expand):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, checked: bool) -> Tensor:
        ctx.packing = packing
        ctx.checked = checked
        return private.without_memory(LazyBatch, (*packing.shape, *x.shape[2:]), dtype=x.dtype, device=x.device)


def materialize(tree: Any) -> Any:
    """The tree with a plain tensor for each lazy one."""
    return mapped(tree, lambda x: x.materialize() if type(x) is LazyBatch else x)
