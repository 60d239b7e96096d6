"""Centrifuge makes language models cheaper: it trains on a shared prefix once, and skips padding.

It also has three lossy methods: a backward on some of the tokens, sparse attention and 4-bit weights.
"""

import importlib
from typing import TYPE_CHECKING, Any

from centrifuge import _legacy
from centrifuge._runtime.imports import import_after
from centrifuge._version import __version__ as __version__

if TYPE_CHECKING:
    from centrifuge import nn, ops
    from centrifuge._bof4.hf.config import BOF4Config
    from centrifuge._bof4.hf.quantize import quantize
    from centrifuge._degradation.mcnemar import degradation_test
    from centrifuge._hf.wrapper import unpatch
    from centrifuge._quoka.hf.prefill import find_heads, patch_prefill
    from centrifuge._training.callback import PatchCallback
    from centrifuge._training.checking import check_gradient
    from centrifuge._training.filtering.graph import backward_filter
    from centrifuge._training.loop import whole_step
    from centrifuge._training.patch import last_step, patch
    from centrifuge._training.prefixes.sampler import PrefixSampler
    from centrifuge._training.settings import DropSchedule

__all__ = [
    "BOF4Config",
    "DropSchedule",
    "PatchCallback",
    "PrefixSampler",
    "backward_filter",
    "check_gradient",
    "degradation_test",
    "find_heads",
    "last_step",
    "nn",
    "ops",
    "patch",
    "patch_prefill",
    "quantize",
    "unpatch",
    "whole_step",
]

# torch, transformers and SciPy take seconds to import, so each name is imported when it is first used.
_HOMES = {
    "BOF4Config": "_bof4.hf.config",
    "DropSchedule": "_training.settings",
    "PatchCallback": "_training.callback",
    "PrefixSampler": "_training.prefixes.sampler",
    "backward_filter": "_training.filtering.graph",
    "check_gradient": "_training.checking",
    "degradation_test": "_degradation.mcnemar",
    "find_heads": "_quoka.hf.prefill",
    "last_step": "_training.patch",
    "patch": "_training.patch",
    "patch_prefill": "_quoka.hf.prefill",
    "quantize": "_bof4.hf.quantize",
    "unpatch": "_hf.wrapper",
    "whole_step": "_training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'centrifuge' has no attribute {name!r}")
    module = importlib.import_module(f"centrifuge.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_legacy.install()
import_after("transformers.quantizers.auto", "centrifuge._bof4.hf.loading")  # which registers the method
import_after("torch.export.pt2_archive", "centrifuge.nn")  # whose ops a stored program may call
