"""Data files: UTF-8 text, JSON Lines, or Python's language reference."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from centrifuge.cli._shared.errors import UsageError

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_MOST_BYTES = 2**26  # of a file that is held whole


def text_of(record: object) -> str:
    """A record's `text`, else its messages, else all of its strings, such as a question and an answer."""
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return "\n".join(filter(None, map(text_of, record)))
    if not isinstance(record, dict):
        return ""
    for key in ("text", "messages", "content"):
        if key in record:
            return text_of(record[key])
    return text_of(list(record.values()))


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in _JSON_LINES


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:  # so that a bad byte's line is known
        for number, line in enumerate(file, 1):
            if "\0" in line:
                raise UsageError(f"{path} has NUL bytes in line {number}, so it is binary or UTF-16; save it as UTF-8")
            if _BAD_BYTE.search(line):
                raise UsageError(f"{path} is not UTF-8 in line {number}; save it as UTF-8")
            yield line


def _check_size(path: Path) -> None:
    if path.stat().st_size > _MOST_BYTES:
        raise UsageError(f"{path} is over {_MOST_BYTES >> 20} MiB, and would be held whole; pass a part of it")


def records(path: Path) -> Iterator[tuple[str, object]]:
    """Each record, after its place for messages. A text file is one record."""
    if not is_json_lines(path):
        _check_size(path)
        yield str(path), "".join(_lines(path)).strip()
        return
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield place, json.loads(line)
            except json.JSONDecodeError as error:
                raise UsageError(f"{place}: not JSON ({error.msg}); JSON Lines has one record on each line") from None


def documents(path: Path | None) -> list[str]:
    if path is None:
        from pydoc_data.topics import topics

        return list(dict.fromkeys(topics.values()))
    _check_size(path)
    found = [text for _, record in records(path) if (text := text_of(record))]
    if not found:
        raise UsageError(f"{path} has no text in it")
    return found
