"""Output files."""

import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from centrifuge.cli._shared.errors import UsageError

# Outlives a process that is killed outright, as for lack of memory: its input ends when that process does.
_JANITOR = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"


def check_new(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not an empty folder; name a new one")


def prepare(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"the output needs a file's name, and {path} is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A temporary folder. The signals that would end the process at once unwind it instead, and so remove this."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only if the block ends well."""
    prepare(path)
    with scratch(path.parent) as folder:
        yield folder / path.name
        (folder / path.name).replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which appears as `path` only if the block ends well."""
    (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with scratch(path.parent) as folder:
        command = [sys.executable, "-I", "-S", "-c", _JANITOR, str(folder)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            (folder / "model").mkdir()
            yield folder / "model"
            (folder / "model").replace(path)
