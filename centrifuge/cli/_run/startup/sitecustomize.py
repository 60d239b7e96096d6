"""Python imports this as it starts. It then runs the module of this name that it hides, if there is one."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    with contextlib.suppress(ImportError):  # this Python has no Centrifuge, which the launcher says at the end
        importlib.import_module("centrifuge.cli._run.command").watch()
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _start()
