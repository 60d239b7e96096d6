"""The one migration for pickles of version 1: where the classes and functions that they name lie now."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

# Each module that such a pickle names: the one that has its names now, and those names.
_MOVED = {
    "integrations._bof4_config": ("_bof4.hf.config", "BOF4Config"),
    "integrations._bof4_loading": ("_bof4.hf.loading", "BOF4Quantizer"),
    "integrations._causal_lm": ("_training.hf.causal_lm", "CausalLMPatch _LossWrapper"),
    "integrations._plain": ("_training.hf.plain", "PlainPatch"),
    "integrations._prefill": ("_quoka.hf.patch", "PrefillPatch _Generate"),
    "integrations._stacks": ("_training.hf.stacks", "refuse_replica"),
    "integrations._state": ("_training.hf.state", "_Signature"),
    "integrations._wrappers": ("_training.hf.wrappers", "HeadWrapper Latest LayerWrapper"),
    "nn._bof4": ("nn", "BOF4Linear"),
    "nn._filtered": ("nn", "FilteredAttention FilteredLinear"),
    "nn._quoka": ("nn", "QuokaAttention"),
    "ops._bof4_recipe": ("_bof4.options", "Recipe"),
    "reference._quoka": ("_quoka.options", "Rule"),
    "training._segment": ("_training.replay.segment", "Segment"),
    "training._settings": ("_training.selection.settings", "DropSchedule Settings"),
    "training._step": ("_training.selection.audit", "History"),
}
_GONE = "integrations", "reference", "training"  # packages, which Python imports on its way to those modules


def _find(home: str, names: str, name: str) -> Any:
    if name not in names.split():
        raise AttributeError(name)
    return getattr(importlib.import_module(f"centrifuge.{home}"), name)


def install() -> None:
    """Nothing is imported until a pickle asks for one of the names."""
    for old, new in (dict.fromkeys(_GONE, ("", "")) | _MOVED).items():
        module = sys.modules[f"centrifuge.{old}"] = ModuleType(f"centrifuge.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, *new)
