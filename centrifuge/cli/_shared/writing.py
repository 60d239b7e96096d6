"""Output files."""

import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from centrifuge.cli._shared.errors import UsageError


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
