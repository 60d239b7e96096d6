"""Centrifuge: a token-filtered backward pass, sparse prefill and 4-bit weights for language models."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from centrifuge import nn, ops
from centrifuge.integrations import _registration
from centrifuge.training._graph import backward_filter
from centrifuge.training._settings import DropSchedule

if TYPE_CHECKING:
    from centrifuge.integrations._bof4_config import BOF4Config
    from centrifuge.integrations._patch import last_step, patch, patch_prefill, unpatch
    from centrifuge.integrations._quantize import quantize

__version__ = "0.1.0"
__all__ = [
    "BOF4Config",
    "DropSchedule",
    "backward_filter",
    "last_step",
    "nn",
    "ops",
    "patch",
    "patch_prefill",
    "quantize",
    "unpatch",
]

_HOMES = {"BOF4Config": "_bof4_config", "quantize": "_quantize"}
_registration.register()


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, and the ops do not need it.
    if name in __all__:
        return getattr(importlib.import_module(f"centrifuge.integrations.{_HOMES.get(name, '_patch')}"), name)
    raise AttributeError(f"module 'centrifuge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
