"""Centrifuge: a token-filtered backward pass and sparse prefill for language models, each in one line."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from centrifuge import nn, ops
from centrifuge.training._graph import backward_filter
from centrifuge.training._settings import DropSchedule

if TYPE_CHECKING:
    from centrifuge.integrations._patch import last_step, patch, patch_prefill, unpatch

__version__ = "0.1.0"
__all__ = ["DropSchedule", "backward_filter", "last_step", "nn", "ops", "patch", "patch_prefill", "unpatch"]


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, and the ops do not need it.
    if name in __all__:
        return getattr(importlib.import_module("centrifuge.integrations._patch"), name)
    raise AttributeError(f"module 'centrifuge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
