"""Registers with a library as soon as both it and Centrifuge are imported, in either order, without importing it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# If it is set, it gets the error of a registration that fails, and the library's own import goes on.
on_failure: Callable[[str, Exception], None] | None = None


def _register(theirs: str, ours: str) -> None:
    try:
        importlib.import_module(ours)
    except Exception as error:
        if on_failure is None:
            raise
        on_failure(theirs, error)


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
                    _register(self.theirs, self.ours)

            spec.loader.exec_module = execute_and_register
        return spec


def import_after(theirs: str, ours: str) -> None:
    if sys.modules.get(theirs) is not None:  # None hides a package
        _register(theirs, ours)
    else:
        sys.meta_path.insert(0, _AfterImport(theirs, ours))
