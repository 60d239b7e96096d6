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


def is_foreign(hook: Any) -> bool:
    """Whether it is a user's."""
    return not (str(_function(hook).__module__).startswith(_PLUMBING) or makes_a_leaf(hook))


def any_foreign(hooks: Iterable[Any]) -> bool:
    return any(map(is_foreign, hooks))


def all_hooked(modules: list[nn.Module]) -> list[nn.Module]:
    """Those with a user's hook, their own or a global one."""
    return [module for module in private.with_hooks(modules) if any_foreign(private.hooks_of(module))]


def hooked_among(modules: list[nn.Module]) -> nn.Module | None:
    """The first with a user's hook."""
    return next(iter(all_hooked(modules)), None)


def is_watched(x: Tensor) -> bool:
    """Whether a user will see its gradient."""
    return x.retains_grad or any_foreign((private.gradient_hooks(x) or {}).values())
