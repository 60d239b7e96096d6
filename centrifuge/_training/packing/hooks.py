"""Tells a user's hooks, which may read or change any row of the batch, from those that only move tensors about."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from centrifuge._runtime import private

_PLUMBING = "torch.", "transformers.", "accelerate.", "deepspeed.", "trl.", "centrifuge."


def _function(hook: Any) -> Any:
    return getattr(hook, "func", hook)


def makes_a_leaf(hook: Any) -> bool:
    """The hook with which transformers, PEFT and many scripts let a frozen embedding feed a checkpoint."""
    return getattr(_function(hook), "__name__", "").startswith("make_inputs_require_grad")


def any_foreign(hooks: Iterable[Any]) -> bool:
    return any(not (str(_function(x).__module__).startswith(_PLUMBING) or makes_a_leaf(x)) for x in hooks)


def hooked_among(modules: list[nn.Module]) -> nn.Module | None:
    """The first with a user's hook, its own or a global one."""
    if not private.have_hooks(modules):
        return None
    return next((module for module in modules if any_foreign(private.hooks_of(module))), None)


def is_watched(x: Tensor) -> bool:
    """Whether a user will see its gradient."""
    return x.retains_grad or any_foreign((private.gradient_hooks(x) or {}).values())
