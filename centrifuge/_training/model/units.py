"""The modules that may run on packed rows, and what has been learnt about each.

A unit takes the place that `Module.compile` uses. That is outside a module's hooks and its compiled code, which so see
plain packed tensors.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import nn

from centrifuge._hf.wrapper import reduced_to
from centrifuge._runtime import private
from centrifuge._runtime.private import CALL, children_of, modules_of, parameters_of
from centrifuge._runtime.swapping import swapped
from centrifuge._training.filtering.replay.segment import Segment
from centrifuge._training.packing.probe import Findings, Schedule

Code = Callable[..., Any]
# A decoder layer; a module in a layer that must see the batch; a module after the layers, such as the final norm.
Kind = Literal["layer", "part", "tail"]

running: ContextVar[Any] = ContextVar("centrifuge_forward", default=None)
in_backward = threading.local()  # `now` refers to the pass that this thread's checkpoints would run again


class Restart(Exception):
    """The pass was packed on an assumption that a layer has just proved wrong."""


def with_forward(module: nn.Module, forward: Code, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module's hooks around other code than its own."""
    if not private.have_hooks([module]):
        return forward(*args, **kwargs)
    stock, thread = module.forward, threading.get_ident()
    with swapped(
        vars(module), "forward", lambda *a, **k: (forward if threading.get_ident() == thread else stock)(*a, **k)
    ):
        return private.call_with_hooks(module, *args, **kwargs)


class Unit:
    """`chain` is the wrappers around the module from a compiled one inwards, and then the module."""

    def __init__(self, chain: list[nn.Module], name: str, kind: Kind, may_be_flat: bool = False) -> None:
        self.chain, self.module, self.kind, self.may_be_flat = chain, chain[-1], kind, may_be_flat
        self.path, self.name = name, f"{name} ({type(self.module).__name__})"
        self.compiled: Code | None = None
        self.was_filtered = False
        self._modules: list[int] = []
        self.forget()

    def forget(self, mixes: bool = False) -> None:
        self.mixes = self.in_parts = mixes  # tokens meet in it by other means than our attention
        self.why: str | None = None  # the probe found that, so its parts' inputs are not taken on trust
        self.refusal: str | None = None  # why an exact pass must be the stock model's
        self.keeps_statistics = False  # so a filtered pass computes its padding
        self.findings, self.largest_crowd = Findings(), 0
        self.too_long = float("inf")  # the length at which it fails the probe
        self.schedule, self.causal_at = Schedule(), set[tuple[bool, bool]]()
        self.segment = Segment(self.name, is_part=self.kind == "part")
        self.attention = Segment(f"the attention of {self.name}", is_part=True)

    def survey(self, mixes: Callable[[nn.Module], bool] = lambda _: False) -> list[nn.Module]:
        """The unit's modules, itself first. They are listed at each call, as PEFT and others replace them."""
        modules = modules_of(self.module)
        if (ids := [*map(id, modules)]) != self._modules:
            self._modules = ids
            self.forget(mixes(self.module))
        return modules

    @property
    def is_compiled(self) -> bool:
        return self.compiled is not None or len(self.chain) > 1

    def install(self) -> "Unit":
        if (there := vars(self.chain[0]).get(CALL)) is not self:
            self.compiled = there.compiled if isinstance(there, Unit) else there
            vars(self.chain[0])[CALL] = self
        return self

    def remove(self) -> None:
        if (table := vars(self.chain[0])).get(CALL) is self:
            table.pop(CALL) if self.compiled is None else table.update({CALL: self.compiled})

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to(None)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is not None:
            return self.compiled(*args, **kwargs)
        return private.call_with_hooks(self.chain[0], *args, **kwargs)

    def with_forward(self, forward: Code) -> Code:
        """Uncompiled."""
        return functools.reduce(
            lambda code, module: functools.partial(with_forward, module, code), self.chain[::-1], forward
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        if (now := running.get()) is None and private.backward_pass() != -1:
            now = vars(in_backward).get("now", lambda: None)()
            if self.was_filtered and not (now and now.is_open and self in now.used):
                raise NotImplementedError(
                    f"{self.name} was run again by torch.utils.checkpoint, which filtering cannot follow. Call "
                    "model.activation_checkpointing_enable(), or wrap the layer in PyTorch's checkpoint_wrapper."
                )
        return now.call(self, args, kwargs) if now and now.takes(self) else self.stock(*args, **kwargs)


def unit_of(module: nn.Module, name: str, kind: Kind, may_be_flat: bool = False) -> Unit:
    there = vars(module).get(CALL)
    return there if isinstance(there, Unit) else Unit([module], name, kind, may_be_flat).install()


def has_convolution(modules: list[nn.Module]) -> bool:
    return any(isinstance(module, nn.Conv1d) for module in modules)


def has_matrix(module: nn.Module) -> bool:
    weights = (p for p in parameters_of(module).values() if p is not None)
    return not isinstance(module, nn.Conv1d | nn.Embedding) and any(p.dim() > 1 for p in weights)


def parts_of(parent: nn.Module, name: str, is_layer: bool) -> Iterator[Unit]:
    """The largest modules in it that have a matrix. Further in, an expert may get as many rows as there are tokens."""
    for key, child in children_of(parent).items():
        if child is None or private.is_compiled_wrapper(child):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or has_convolution(inside := modules_of(child)):
            yield from parts_of(child, f"{name}.{key}", False)
        elif any(map(has_matrix, inside)):
            yield unit_of(child, f"{name}.{key}", "part", is_layer)
