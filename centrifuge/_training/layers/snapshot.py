"""What modules' results depend on, beside their inputs and the values of their weights."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from centrifuge._runtime import private
from centrifuge._runtime.swapping import swapped

_SCALARS = frozenset((bool, int, float, str))
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


class _Attribute(NamedTuple):
    module: nn.Module
    name: str
    value: Any


class _Autocast(NamedTuple):
    device_type: str
    dtype: torch.dtype
    enabled: bool

    @classmethod
    def of(cls, device_type: str) -> "_Autocast":
        return cls(device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type))


def _plain_attributes(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Any]]:
    """Scalars, and lists and dicts of them, as the names and the scales of a layer's adapters are."""
    found = []
    for module in modules:
        table = module.__dict__
        for name in table.keys() - _OF_EVERY_MODULE:
            value = table[name]
            kind = type(value)
            if kind in _SCALARS:
                found.append((module, name, value))
            elif kind is list or kind is dict:
                items = value.values() if kind is dict else value
                if _SCALARS.issuperset(map(type, items)):
                    found.append((module, name, value.copy()))
    return found


class ModelSnapshot:
    """The modules' plain attributes, which hold their mode and their adapters' state; what trains; and autocast."""

    def __init__(self, modules: list[nn.Module], parameters: list[nn.Parameter], device_type: str) -> None:
        if fsdp1 := private.fsdp1():  # whose attributes say whether it reduces gradients
            kinds = {kind for kind in set(map(type, modules)) if issubclass(kind, fsdp1)}
            modules = [module for module in modules if type(module) not in kinds]
        self.parameters = parameters
        self._attributes = _plain_attributes(modules)
        self._requires_grad = [p.requires_grad for p in parameters]
        self._autocast = _Autocast.of(device_type)

    def _changed(self) -> list[_Attribute]:
        changed = []
        for module, name, then in self._attributes:
            now = module.__dict__.get(name)
            if now is not then and (type(now) is not type(then) or now != then):
                changed.append(_Attribute(module, name, then))
        return changed

    def forget_changed(self) -> None:
        """Stops watching what the model changed itself in a pass, such as a counter."""
        changed = {(module, name) for module, name, _ in self._changed()}
        self._attributes = [each for each in self._attributes if each[:2] not in changed]

    def difference(self) -> str | None:
        """The name of something that has changed since, if anything has."""
        if changed := self._changed():
            return f"{type(changed[0].module).__name__}.{changed[0].name}"
        if self._requires_grad != [p.requires_grad for p in self.parameters]:
            return "a parameter's requires_grad"
        if self._autocast != _Autocast.of(self._autocast.device_type):
            return "autocast"
        return None

    def restored(self) -> ExitStack:
        """Puts everything back as it was, until the result is closed."""
        stack = ExitStack()
        for module, name, value in self._changed():
            stack.enter_context(swapped(vars(module), name, value))
        for p, requires_grad in zip(self.parameters, self._requires_grad, strict=True):
            if p.requires_grad != requires_grad:
                stack.callback(p.requires_grad_, p.requires_grad)
                p.requires_grad_(requires_grad)
        if self._autocast.enabled or torch.is_autocast_enabled(self._autocast.device_type):
            stack.enter_context(torch.autocast(*self._autocast, cache_enabled=False))
        return stack
