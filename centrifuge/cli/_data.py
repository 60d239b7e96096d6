"""The demo's text: a UTF-8 text file, a JSON Lines file, or Python's language reference."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from centrifuge.cli._errors import UsageError

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_MOST_BYTES = 2**28


def _text_of(record: object) -> str:
    """A record's `text`, else its messages, else all of its strings, such as a question and an answer."""
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return "\n".join(filter(None, map(_text_of, record)))
    if not isinstance(record, dict):
        return ""
    for key in ("text", "messages", "content"):
        if key in record:
            return _text_of(record[key])
    return _text_of(list(record.values()))


def _records(path: Path, text: str) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, line {number}: not JSON ({error.msg}); JSON Lines has one record on each line"
            ) from None
        if found := _text_of(record):
            yield found


def documents(path: Path | None) -> list[str]:
    if path is None:
        from pydoc_data.topics import topics

        return list(dict.fromkeys(topics.values()))
    if path.stat().st_size > _MOST_BYTES:
        raise UsageError(
            f"{path} is over {_MOST_BYTES >> 20} MiB, and the demo reads only a little; pass its first part"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path} has NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")
    found = list(_records(path, text)) if path.suffix.lower() in _JSON_LINES else [text.strip()]
    if not any(found):
        raise UsageError(f"{path} has no text in it")
    return found
