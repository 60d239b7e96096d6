"""Tells code from the libraries that we have read and tested from any other, of which nothing may be assumed."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from centrifuge._runtime import private

FRAMEWORKS = "trl", "axolotl", "swift", "llamafactory", "verl"
_LIBRARIES = {
    *("builtins", "contextlib", "centrifuge", "torch", "transformers", "accelerate", "peft", "deepspeed"),
    *("bitsandbytes", "kernels", "liger_kernel", "torchao", *FRAMEWORKS),
}


def homes(code: Any) -> Iterator[str]:
    """The Python module that defines a callable, and that of each one which it wraps.

    `__module__` would not do, as `functools.wraps` copies it.
    """
    pending = [code]
    seen = set[int]()
    while pending:
        code = pending.pop()
        if code is None or id(code) in seen:
            continue
        seen.add(id(code))
        if inspect.ismethod(code) or isinstance(code, staticmethod | classmethod):
            pending.append(code.__func__)
            continue
        if isinstance(code, functools.partial):
            pending.append(code.func)
        elif inspect.isfunction(code):
            yield code.__globals__.get("__name__", "")
        else:
            yield type(code).__module__
        pending.append(getattr(code, "__wrapped__", None))


def is_known(code: Any) -> bool:
    return all(home.partition(".")[0] in _LIBRARIES for home in homes(code))


@functools.lru_cache(maxsize=1024)
def _is_known_function(function: Any) -> bool:
    return is_known(function)


def first_unknown(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first whose `forward` is not a known library's."""
    for module in modules:
        replaced = vars(module).get("forward")
        if not _is_known_function(type(module).forward) or (replaced is not None and not is_known(replaced)):
            return module
    return None


def first_with_unknown_hook(modules: list[nn.Module]) -> nn.Module | None:
    """The first with a hook that is not a known library's."""
    if not private.have_hooks(modules):
        return None
    return next((module for module in modules if not all(map(is_known, private.hooks_of(module)))), None)
