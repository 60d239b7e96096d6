"""Output files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from centrifuge.cli._shared.errors import UsageError


def prepare(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"the output needs a file's name, and {path} is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only if the block ends well."""
    prepare(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch) / path.name
        yield partial
        partial.replace(path)
