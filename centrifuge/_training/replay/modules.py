"""Quick looks at a module's parts. They are taken at every step, as other libraries change a model at any time."""

from __future__ import annotations

from torch import nn

_EVERY = nn.modules.module


def modules_of(root: nn.Module) -> list[nn.Module]:
    """As `root.modules()`, but breadth first, and in a fifth of the time."""
    found, seen = [root], {root}
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def has_backward_hooks(module: nn.Module) -> bool:
    """Its own, or those registered for all modules."""
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or _EVERY._global_backward_hooks or _EVERY._global_backward_pre_hooks)


def have_hooks(modules: list[nn.Module]) -> bool:
    """Of any kind."""
    every = _EVERY._global_forward_hooks, _EVERY._global_forward_pre_hooks
    if any(every) or _EVERY._global_backward_hooks or _EVERY._global_backward_pre_hooks:
        return True
    return any(
        [m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks for m in modules]
    )
