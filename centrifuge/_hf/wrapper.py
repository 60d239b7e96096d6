"""What a patch puts in place of a method, and `unpatch`.

A copy or a pickle has the stock method in a wrapper's place, and is patched again.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)
TRAINING, PREFILL = "_centrifuge_patch", "_centrifuge_prefill"  # the attributes under which a model holds its patches


def reduced_to(x: object) -> tuple[Any, ...]:
    return operator.getitem, ((x,), 0)


class Hook:
    """A module's hook that is left out of copies and pickles."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to(None)


class Wrapper:
    """Stands in for a module's `forward`, or for another method."""

    method = "forward"
    attribute: str | None = TRAINING  # of the patch that it belongs to. With none, it is copied as it is

    def __init__(self, module: nn.Module) -> None:
        self.module, self.previous, self.active = module, vars(module).get(self.method), True
        vars(module)[self.method] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        own = getattr(type(self.module), self.method)
        if torch.compiler.is_compiling():  # torch 2.11 cannot trace the binding of a method
            return self.previous or functools.partial(own, self.module)
        return self.previous or own.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The module is still empty when this is read, so `getattr` finds its class's method."""
        if self.attribute is None:
            return super().__reduce_ex__(protocol)
        return (getattr, (self.module, self.method)) if self.previous is None else reduced_to(self.previous)

    def restore(self) -> bool:
        """Wraps the method again if this wrapper is surely gone, as when accelerate removes a hook that is older."""
        top = link = vars(self.module).get(self.method)
        while link is not None and getattr(link, "__func__", None) is not getattr(type(self.module), self.method):
            if link is self or (link := getattr(link, "__wrapped__", None)) is None:
                return False
        self.previous, vars(self.module)[self.method] = None if top is link else top, self
        return True

    def remove(self) -> None:
        """Puts the stock method back.

        If something has wrapped this wrapper since, it stays, and only passes calls on.
        """
        self.active = False
        while isinstance(top := vars(self.module).get(self.method), Wrapper) and not top.active:
            del vars(self.module)[self.method]
            if top.previous is not None:
                vars(self.module)[self.method] = top.previous


def patch_of(model: object, attribute: str) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model; got {type(model).__name__}. For a trainer, pass trainer.model.")
    return next((vars(module)[attribute] for module in model.modules() if attribute in vars(module)), None)


def unpatch(model: Model) -> Model:
    """Undoes `patch` and `patch_prefill`, and returns the model. Does nothing to a model that is not patched."""
    for attribute in (TRAINING, PREFILL):
        if state := patch_of(model, attribute):
            state.remove()
    return model
