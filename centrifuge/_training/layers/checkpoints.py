"""Activation checkpoints: transformers' own, which a layer has as a flag, and PyTorch's wrappers."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch.utils.checkpoint
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from centrifuge._runtime import private
from centrifuge._runtime.swapping import all_swapped, swapped
from centrifuge._training.provenance import homes

FLAG = "gradient_checkpointing"  # of a transformers layer


def just_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A checkpoint function that checkpoints nothing."""
    return function(*args, **kwargs)


def wrappers_among(modules: list[nn.Module]) -> list[nn.Module]:
    wrapper = private.checkpoint_wrapper()
    kinds = {kind for kind in set(map(type, modules)) if issubclass(kind, wrapper)}  # its check is slow
    return [module for module in modules if type(module) in kinds] if kinds else []


def has_flag(layer: nn.Module) -> bool:
    return bool(vars(layer).get(FLAG))


def is_pytorchs(function: Any) -> bool:
    """Whether a checkpoint function is PyTorch's, with any options, or transformers' that offloads."""
    is_known = all(home.startswith(("torch.", "transformers.")) for home in homes(function))
    return is_known and isinstance(function, functools.partial)


def are_pytorchs(layers: Iterable[nn.Module]) -> bool:
    return all(is_pytorchs(getattr(layer, private.CHECKPOINT)) for layer in layers if has_flag(layer))


def is_plain(layer: nn.Module) -> bool:
    """Whether its checkpoint function is PyTorch's, with no option that selects, offloads or debugs."""
    function = getattr(layer, private.CHECKPOINT)
    if not isinstance(function, functools.partial) or function.func is not torch.utils.checkpoint.checkpoint:
        return False
    return function.keywords.keys() <= {"use_reentrant", "preserve_rng_state"}


def turned_off(layers: Iterable[nn.Module], wrappers: Iterable[nn.Module]) -> ExitStack:
    """Turns off the checkpoints of these layers, and these wrappers, until the result is closed."""
    changes: list[tuple[dict[str, Any], str, Any]] = [(vars(layer), FLAG, False) for layer in layers if has_flag(layer)]
    changes += [(vars(wrapper), "checkpoint_fn", just_call) for wrapper in wrappers]
    return all_swapped(changes)


def starts_in_forward(layer: nn.Module) -> bool:
    """Whether the layer's `forward` will start a checkpoint. In transformers 5.10 to 5.17, its `__call__` has."""
    is_transformers = isinstance(layer, GradientCheckpointingLayer)
    return is_transformers and has_flag(layer) and layer.training and "__call__" not in vars(GradientCheckpointingLayer)


def around_both_runs(layer: nn.Module, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Has the checkpoint that the layer's `forward` starts run its code by `around(code, *args)`."""
    stock = getattr(layer, private.CHECKPOINT)

    def checkpoint(code: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(functools.partial(around, code), *args, **kwargs)

    return swapped(vars(layer), private.CHECKPOINT, checkpoint)


def is_wrapper(module: nn.Module) -> bool:
    """Whether it is a checkpoint's or the compiler's wrapper around one module."""
    return private.is_compiled_wrapper(module) or isinstance(module, private.checkpoint_wrapper())


def unwrapped(module: nn.Module) -> list[nn.Module]:
    """What is inside all of its wrappers."""
    if not is_wrapper(module):
        return [module]
    return [inner for child in module.children() for inner in unwrapped(child)]
