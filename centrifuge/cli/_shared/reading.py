"""Data files: UTF-8 text, or JSON Lines."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from centrifuge.cli._shared.errors import UsageError

_JSON_LINES, _TABLES = {".jsonl", ".ndjson", ".json", ".jl", ".jsonlines"}, {".csv", ".tsv"}
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_MOST_BYTES = 2**26  # of a file that is held whole


def _suffix(path: Path) -> str:
    """Editors and browsers add .txt."""
    return Path(path.name.lower().removesuffix(".txt")).suffix


def is_json_lines(path: Path) -> bool:
    """By its name; or else by its first lines, unless it is a pipe, which can be read but once."""
    if _suffix(path) in _JSON_LINES or not path.is_file():
        return _suffix(path) in _JSON_LINES
    with path.open("rb") as file:
        if b"{" not in file.read(64):
            return False
    first = list(itertools.islice(filter(str.strip, _lines(path)), 3))
    try:
        return bool(first) and all(isinstance(json.loads(line), dict) for line in first)
    except json.JSONDecodeError:
        return False


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:  # so that a bad byte's line is known
        for number, line in enumerate(file, 1):
            if "\0" in line:
                raise UsageError(f"{path} has NUL bytes in line {number}, so it is binary or UTF-16; save it as UTF-8")
            if _BAD_BYTE.search(line):
                raise UsageError(f"{path} is not UTF-8 in line {number}; save it as UTF-8")
            yield line


def check_size(path: Path) -> None:
    if path.stat().st_size > _MOST_BYTES:
        raise UsageError(f"{path} is over {_MOST_BYTES >> 20} MiB, and would be held whole; pass a part of it")


def records(path: Path) -> Iterator[tuple[str, object]]:
    """Each record, after its place for messages. A text file is one record."""
    if _suffix(path) in _TABLES:
        raise UsageError(
            f'{path} is a table; save it as JSON Lines, with a record such as {{"text": ...}} on each line'
        )
    if not is_json_lines(path):
        check_size(path)
        yield str(path), "".join(_lines(path)).strip()
        return
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield place, json.loads(line)
            except json.JSONDecodeError as error:
                raise UsageError(f"{place}: not JSON ({error.msg}); JSON Lines has one record on each line") from None
