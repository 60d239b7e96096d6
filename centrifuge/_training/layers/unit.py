"""A `Unit` intercepts one module's calls, and hands them to the pass that is running.

It takes the place that `Module.compile` uses. That is outside the module's hooks and its compiled code, which so see
plain packed tensors.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import nn

from centrifuge._hf.wrapper import reduced_to
from centrifuge._runtime import private
from centrifuge._runtime.private import CALL, children_of, modules_of, parameters_of
from centrifuge._runtime.swapping import swapped

Code = Callable[..., Any]


class Interceptor(Protocol):
    """A pass that runs some modules in its own way."""

    def takes(self, unit: "Unit") -> bool: ...

    def call(self, unit: "Unit", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _InBackward(threading.local):
    """The pass whose layers a checkpoint would run again, in the backward that this thread is running."""

    interceptor: weakref.ref[Interceptor] | None = None


running: ContextVar[Interceptor | None] = ContextVar("centrifuge_forward", default=None)
in_backward = _InBackward()


def _call_hooks_around(module: nn.Module, code: Code, /, *args: Any, **kwargs: Any) -> Any:
    if not private.have_hooks([module]):
        return code(*args, **kwargs)
    stock = module.forward
    thread = threading.get_ident()

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (code if threading.get_ident() == thread else stock)(*args, **kwargs)

    with swapped(vars(module), "forward", forward):
        return private.call_with_hooks(module, *args, **kwargs)


class Unit:
    """`chain` is the wrappers around the module from a compiled one inwards, and then the module."""

    def __init__(self, chain: list[nn.Module], path: str) -> None:
        self.chain = chain
        self.module = chain[-1]
        self.modules = modules_of(self.module)  # itself first
        self.with_wrappers = [*chain[:-1], *self.modules]
        self.path = path
        self.name = f"{path} ({type(self.module).__name__})"
        self.compiled: Code | None = None  # what `Module.compile` had put in this place
        self.memo: dict[Hashable, Any] = {}  # what interceptors keep about the module, from pass to pass

    @property
    def is_compiled(self) -> bool:
        return self.compiled is not None or len(self.chain) > 1

    def is_plain_linear(self) -> bool:
        """Whether a call is `F.linear` with the module's own parameters, and no more than that and any hooks."""
        module = self.module
        is_stock = type(module) is nn.Linear and nn.Linear.forward.__globals__ is vars(nn.modules.linear)
        if not is_stock or self.compiled is not None or "forward" in vars(module):
            return False
        return parameters_of(module).keys() == {"weight", "bias"} and "weight" not in vars(module)

    def install(self) -> None:
        table = vars(self.chain[0])
        there = table.get(CALL)
        if there is not self:
            self.compiled = there.compiled if isinstance(there, Unit) else there
            table[CALL] = self

    def remove(self) -> None:
        table = vars(self.chain[0])
        if table.get(CALL) is not self:
            return
        if self.compiled is None:
            del table[CALL]
        else:
            table[CALL] = self.compiled

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to(None)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """The module's call as it would be without us: with its hooks, and compiled if it is."""
        if self.compiled is not None:
            return self.compiled(*args, **kwargs)
        return private.call_with_hooks(self.chain[0], *args, **kwargs)

    def with_hooks(self, code: Code) -> Code:
        """`code` in the place of the module's `forward`, inside its hooks. Nothing is compiled."""
        for module in reversed(self.chain):
            code = functools.partial(_call_hooks_around, module, code)
        return code

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        interceptor = running.get()
        if interceptor is None and in_backward.interceptor is not None and private.backward_pass() != -1:
            interceptor = in_backward.interceptor()
        if interceptor is not None and interceptor.takes(self):
            return interceptor.call(self, args, kwargs)
        return self.stock(*args, **kwargs)


def unit_of(module: nn.Module, path: str) -> Unit:
    """The module's unit, which is installed if it has none. PEFT and others may have replaced modules inside it."""
    unit = vars(module).get(CALL)
    if isinstance(unit, Unit):
        unit.modules = modules_of(module)
    else:
        unit = Unit([module], path)
        unit.install()
    return unit


def has_convolution(modules: list[nn.Module]) -> bool:
    return any(isinstance(module, nn.Conv1d) for module in modules)


def first_with_running_statistics(modules: list[nn.Module]) -> nn.Module | None:
    """The first that learns from the whole batch as it runs, as batch normalization does."""
    return next((module for module in modules if vars(module).get("track_running_stats") and module.training), None)


def has_matrix(module: nn.Module) -> bool:
    """Whether the module itself holds a weight that rows are multiplied by."""
    if isinstance(module, nn.Conv1d | nn.Embedding):
        return False
    return any(p is not None and p.dim() > 1 for p in parameters_of(module).values())


def parts_of(parent: nn.Module, path: str) -> Iterator[Unit]:
    """The largest modules in it that have a matrix and no convolution."""
    for name, child in children_of(parent).items():
        if child is None or private.is_compiled_wrapper(child):
            continue
        inside = modules_of(child)
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or has_convolution(inside):
            yield from parts_of(child, f"{path}.{name}")
        elif any(map(has_matrix, inside)):
            yield unit_of(child, f"{path}.{name}")
