"""A transformers module of fused experts, with 4-bit weights."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._bof4 import grouped, products, storage, stored
from centrifuge._bof4.linear import recipe_of
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.weight import Weight, refuse_write
from centrifuge._runtime import private
from centrifuge._runtime.private import parameters_of

Project = Callable[[str, Tensor, Tensor], Tensor]  # of a stack's name, the sorted rows, and where the shares end


def stacks_of(module: Any) -> tuple[str, ...]:
    """The names of its weights, if transformers' interface for experts describes the module."""
    return _stacks(module) if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys() else ()


def _stacks(module: Any) -> tuple[str, ...]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def as_stack(module: Any, weight: Tensor) -> Tensor:
    """[experts, out, in], and back."""
    return weight.mT if module.is_transposed else weight


def run(module: Any, project: Project, experts: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What the interface defines. Nothing waits for the device."""
    chosen, order, ends = grouped.deal(ids, experts)
    x = hidden[order // ids.shape[-1]]
    for name in _stacks(module):
        x = project(name, x, ends)
        x = x + getattr(module, f"{name}_bias")[chosen].to(x.dtype) if module.has_bias else x
        x = private.after_projection(module, x, chosen if name == "down_proj" else None)
    return grouped.collect(x, order, weights).to(hidden.dtype)


def _copy_of(module: nn.Module, target: nn.Module) -> Any:
    """Gives `target` the module's parameters and children, in tables of its own."""
    vars(target).update({k: x.copy() if isinstance(x, dict | set) else x for k, x in vars(module).items()})
    for name in private.DEVICE_HOOK_NAMES:
        vars(target).pop(name, None)
    return target


class BOF4Experts(private.Convertible):
    """Fused experts with 4-bit weights.

    It has the attributes of the module that it replaces, and borrows that one's other methods.

    A stack's tensors are named after its dense weight, whose own name holds the header: PEFT looks for it there.
    """

    def __init__(self, module: Any, recipe: Recipe, backend: str) -> None:
        """Takes over all of `module` but its stacks of weights, which are still to be put in."""
        super().__init__()
        _copy_of(module, self)
        self._kind, self._recipe, self.backend = type(module), recipe_of(recipe), backend
        self._dtype = module.down_proj.dtype
        self._shapes = {name: as_stack(module, parameters_of(self).pop(name)).shape for name in stacks_of(module)}
        self._names = list(inspect.signature(module.forward).parameters)[:3]
        self._adapters: dict[str, Project] = {}
        vars(self)[private.INITIALIZED] = True

    def __getattr__(self, name: str) -> Any:
        method = None if name.startswith("__") else getattr(vars(self).get("_kind"), name, None)
        return functools.partial(method, self) if inspect.isfunction(method) else super().__getattr__(name)

    def packed(self, name: str) -> Packed:
        return stored.held(self, f"{name}_")

    def add_header(self, name: str) -> Tensor:
        packed, (experts, _, columns) = self.packed(name), self._shapes[name]
        header = storage.header(packed, columns, experts)
        parameters_of(self)[name] = stored.Frozen(header.to(packed.codes.device), False)
        return header

    def _project(self, name: str, x: Tensor, ends: Tensor) -> Tensor:
        narrow, backend, dtype = stored.computing(x, self._recipe, self.backend)
        y = grouped.linear(narrow, self.packed(name), ends, backend).to(dtype)
        return y + self._adapters[name](name, x.to(dtype), ends) if name in self._adapters else y

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, ids, weights = *args, *[kwargs[name] for name in self._names[len(args) :]]
        return run(self, self._project, self._shapes["down_proj"][0], hidden, ids, weights)

    def dequantize(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """The stack of this name, in the dense weight's layout."""
        experts, _, columns = self._shapes[name]
        flat = products.dequantize(products.operands(self.packed(name)), columns, dtype or self._dtype, self.backend)
        return as_stack(self, flat.unflatten(0, (experts, -1))).contiguous()

    def view(self, name: str) -> Tensor:
        """The stack as a tensor with no memory, like a BOF4Linear's `weight`, but read-only."""
        like = as_stack(self, torch.empty(self._shapes[name], dtype=self._dtype, device="meta")).contiguous()
        device = parameters_of(self)[f"{name}_codes"].device
        return Weight(like, device, functools.partial(self.dequantize, name), refuse_write)

    def dense(self, dtype: torch.dtype) -> nn.Module:
        module = _copy_of(self, object.__new__(self._kind))
        for name in self._shapes:
            trains = isinstance(self.packed(name).codes, stored.Trainable)
            for field in Packed._fields:
                parameters_of(module).pop(f"{name}_{field}", None)
            parameters_of(module)[name] = nn.Parameter(self.dequantize(name, dtype), trains)
        for name in ("_kind", "_recipe", "backend", "_dtype", "_shapes", "_names", "_adapters"):
            del vars(module)[name]
        return module

    def _converting(self, fn: Callable[[Tensor], Tensor]) -> None:
        self._dtype = stored.converted(fn, self._dtype, next(self.parameters()).device)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state_dict = dict(state_dict)
        for name, (experts, rows, columns) in self._shapes.items():
            state_dict |= stored.take(self, f"{name}_", state_dict, prefix, experts * rows, columns, experts)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(shape)}" for name, shape in self._shapes.items())
