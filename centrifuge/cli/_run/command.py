"""`centrifuge run`: runs a script or a command, and patches what a `Trainer` trains, in its processes too."""

import argparse
import errno
import importlib.util
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from centrifuge._runtime import imports
from centrifuge._training.options import TRIAL_DROP
from centrifuge.cli._run import programs
from centrifuge.cli._shared.errors import UsageError

SETTINGS = "CENTRIFUGE_RUN"  # JSON: `patch`'s arguments, and the file to touch when a Trainer trains


def _say_unfit(library: str, error: Exception) -> None:
    message = (
        f"centrifuge run: Centrifuge does not fit this version of {library}, and leaves it alone ({error!r}). Install "
        "a version that docs/support.md lists."
    )
    print(message, file=sys.stderr)


def watch() -> None:
    if SETTINGS in os.environ:
        imports.on_failure = _say_unfit
        imports.import_after("transformers.trainer", "centrifuge.cli._run.joining")


def _start(name: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(name, run_name="__main__")


def _call(words: list[str]) -> None:
    """Passes on open files, and the signals that a scheduler sends. A terminal's reach the program by themselves."""
    try:
        child = subprocess.Popen(words, close_fds=False)
    except OSError as error:
        if error.errno == errno.ENOEXEC and programs.is_text(Path(words[0])):  # a script with no #!
            return _call([programs.shell(), *words])
        way = "; give it the run bit, with chmod +x" if isinstance(error, PermissionError) else ""
        raise UsageError(f"cannot start {words[0]}: {error.strerror}{way}") from None
    with child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
            signal.signal(number, lambda got, _: child.send_signal(got))
    sys.exit(child.returncode if child.returncode >= 0 else 128 - child.returncode)


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return False


def run(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    if not (words := programs.take_assignments([*(options.module or ()), *options.script])):
        raise UsageError("name a script, a command, or a module after -m, and then its own arguments")
    try:
        command = None if is_module else programs.command_for(words[0])
    except OSError as error:
        raise UsageError(f"cannot read {words[0]}: {error.strerror}") from None
    if options.select and options.drop is None:
        raise UsageError(
            f"--select chooses the tokens to keep, and by default none is dropped. Add --drop {TRIAL_DROP}, say, which "
            "makes the gradient approximate; or leave --select out"
        )
    if options.check_recomputation and options.drop:
        raise UsageError("--check-recomputation needs each layer recomputed whole; leave it or --drop out")
    sys.argv, sys.path[0] = words, os.getcwd() if is_module else str(Path(words[0]).resolve().parent)
    with tempfile.TemporaryDirectory() as folder:
        trained, owner = Path(folder) / "trained", os.getpid()
        settings = {"drop": options.drop or 0, "select": options.select, "trained": str(trained)}
        settings |= {name: getattr(options, name) for name in ("group_by_prefix", "verify", "check_recomputation")}
        os.environ[SETTINGS] = json.dumps(settings)
        paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        watch()
        if is_module and not _exists(words[0]):
            raise UsageError(f"there is no module {words[0]}")
        try:
            _start(words[0], is_module) if command is None else _call([*command, *words[1:]])
        except SystemExit as stop:
            if stop.code:
                raise
        if not trained.exists() and os.getpid() == owner:
            print(
                "centrifuge run: no transformers Trainer trained, so nothing was patched. "
                "In a loop of your own, add centrifuge.patch(model). "
                "If the job has a Python environment of its own, install Centrifuge there.",
                file=sys.stderr,
            )
    return 0
