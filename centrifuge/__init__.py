"""Centrifuge: a token-filtered backward pass, sparse prefill and 4-bit weights for language models."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from centrifuge import nn, ops
from centrifuge.integrations import _registration
from centrifuge.training._graph import backward_filter
from centrifuge.training._settings import DropSchedule

if TYPE_CHECKING:
    from centrifuge._degradation import degradation_test
    from centrifuge.integrations._bof4_config import BOF4Config
    from centrifuge.integrations._patch import last_step, patch, patch_prefill, unpatch
    from centrifuge.integrations._quantize import quantize

__version__ = "0.1.0"
__all__ = [
    "BOF4Config",
    "DropSchedule",
    "backward_filter",
    "degradation_test",
    "last_step",
    "nn",
    "ops",
    "patch",
    "patch_prefill",
    "quantize",
    "unpatch",
]

_HOMES = {
    "BOF4Config": "integrations._bof4_config",
    "degradation_test": "_degradation",
    "quantize": "integrations._quantize",
}
_registration.register()


def __getattr__(name: str) -> Any:
    # transformers and SciPy take seconds to import, and the ops need neither.
    if name in __all__:
        return getattr(importlib.import_module(f"centrifuge.{_HOMES.get(name, 'integrations._patch')}"), name)
    raise AttributeError(f"module 'centrifuge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
