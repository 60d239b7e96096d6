"""The module paths that released pickles, docs and entry points name. Nothing may be taken out of this table."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# Each old module, and the one that now has its names.
_MOVED = {
    "integrations": "",
    "integrations._bof4_config": "_bof4.hf.config",
    "integrations._bof4_loading": "_bof4.hf.loading",
    "integrations._causal_lm": "_training.hf.causal_lm",
    "integrations._plain": "_training.hf.plain",
    "integrations._prefill": "_quoka.hf.patch",
    "integrations._stacks": "_training.hf.stacks",
    "integrations._state": "_training.hf.state",
    "integrations._vllm": "_vllm",
    "integrations._wrappers": "_training.hf.wrappers",
    "nn._bof4": "nn",
    "nn._filtered": "nn",
    "nn._quoka": "nn",
    "ops._attention": "ops",
    "ops._bof4_recipe": "_bof4.options",
    "ops._linear": "ops",
    "ops._quoka": "ops",
    "ops._quoka_paged": "ops",
    "reference": "",
    "reference._quoka": "_quoka.options",
    "training": "",
    "training._segment": "_training.replay.segment",
    "training._settings": "_training.selection.settings",
    "training._step": "_training.selection.audit",
}


class _OldPaths:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name == "centrifuge.reference._bof4_solver":  # it is run with `python -m`
            return importlib.util.spec_from_file_location(name, Path(__file__).parent / "_bof4/solver.py")
        package, _dot, old = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if package == "centrifuge" and old in _MOVED else None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := _MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f"centrifuge.{new}"))
            vars(module).update({name: x for name, x in names.items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_OldPaths())
