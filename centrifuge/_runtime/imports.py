"""Registers with a library as soon as both it and Centrifuge are imported, in either order, without importing it."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport:
    """A finder that watches for one module, and leaves finding it to the others."""

    def __init__(self, theirs: str, ours: str) -> None:
        self.theirs, self.ours, self.finding = theirs, ours, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.theirs or self.finding:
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
                if module.__name__ == name:
                    importlib.import_module(self.ours)

            spec.loader.exec_module = execute_and_register
        return spec


def import_after(theirs: str, ours: str) -> None:
    if sys.modules.get(theirs) is not None:  # None hides a package
        importlib.import_module(ours)
    else:
        sys.meta_path.insert(0, _AfterImport(theirs, ours))
