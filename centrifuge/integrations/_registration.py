"""Registers BOF4 with transformers as soon as both are imported, in either order, without importing transformers."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY, _OURS = "transformers.quantizers.auto", "centrifuge.integrations._bof4_loading"


class _AfterImport:
    """A finder that watches for one module, and leaves finding it to the others."""

    def __init__(self) -> None:
        self.finding = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _REGISTRY or self.finding:
            return None
        self.finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.finding = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _REGISTRY:
                    importlib.import_module(_OURS)

            spec.loader.exec_module = execute_and_register
        return spec


def register() -> None:
    if _REGISTRY in sys.modules:
        importlib.import_module(_OURS)
    else:
        sys.meta_path.insert(0, _AfterImport())
