"""A hidden state whose copies were computed as one has no gradient of its own. Asking for it raises."""

import weakref
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._training.packing import hooks
from centrifuge._training.packing.arguments import tensors_in

_NO_GRADIENT = (
    "Centrifuge computed the copies of a shared token as one, so this hidden state has no gradient of its own. "
    "Call retain_grad or register_hook on it in a forward hook, or patch with compact=False."
)


class _Merged(Tensor):
    """Differs from a plain tensor only as an input of `torch.autograd.grad`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad and any(type(x) is cls for x in tensors_in(args[1])):
            raise NotImplementedError(_NO_GRADIENT)
        if not all(kind in (cls, Tensor) for kind in types):
            return NotImplemented
        with private.without_subclasses():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class Tie(torch.autograd.Function):
    """The packed rows, with an edge to their batch that carries nothing. So `backward(inputs=batch)` reaches them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, batch: Tensor) -> Tensor:
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def mark(batch: weakref.ref[Tensor]) -> None:
    """In place, as a hook or the model's output may hold it already."""
    if type(x := batch()) is Tensor:
        x.__class__ = _Merged


def refuse_if_watched(batch: weakref.ref[Tensor], _: Tensor) -> None:
    """A hook on the packed rows' gradient."""
    if (x := batch()) is not None and hooks.is_watched(x):
        raise NotImplementedError(_NO_GRADIENT)
