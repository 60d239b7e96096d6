"""The usual layouts of a record, read by their fields' names."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from centrifuge.cli._shared import reading
from centrifuge.cli._shared.errors import UsageError

_PROMPTS, _ANSWERS = ("prompt", "question"), ("answer", "completion")


def note(message: str) -> None:
    print(f"Note: {message}", file=sys.stderr)


def checked(place: str, name: str, text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{place}: {name} has half of a surrogate pair, which is no character; remove it")
    return text


def filled(record: dict[str, Any]) -> dict[str, Any]:
    """A data set that joins several layouts has null in the others' fields."""
    return {name: value for name, value in record.items() if value is not None}


def pair_in(record: dict[str, Any]) -> tuple[str, ...]:
    """The names of a prompt and of its answer, or none."""
    found = tuple(next((name for name in names if name in record), "") for names in (_PROMPTS, _ANSWERS))
    return found if all(found) else ()


def named(place: str, record: object, fields: Sequence[str]) -> list[Any]:
    given = filled(record) if isinstance(record, dict) else {}
    if absent := [name for name in fields if name not in given]:
        raise UsageError(f"{place} has no {absent[0]}, which --fields names; it has {', '.join(given) or 'no fields'}")
    return [given[name] for name in fields]


def _strings(value: object, numbers: bool = False) -> str:
    """Of a field: its text, or that of its messages or their parts."""
    if isinstance(value, str) or (numbers and isinstance(value, int | float)):
        return str(value)
    if isinstance(value, list):
        return "\n".join(filter(None, (_strings(x, numbers) for x in value)))
    if not isinstance(value, dict):
        return ""
    own = next((name for name in ("text", "messages", "content", "value") if name in value), None)
    return _strings(value[own], numbers) if own else "" if "type" in value else _strings(list(value.values()))


class Texts:
    """Gives the text of each record of one file, and notes at the end what it guessed or left out."""

    def __init__(self, path: Path, fields: Sequence[str] | None) -> None:
        if fields and not reading.is_json_lines(path):
            raise UsageError(f"--fields names the fields of JSON Lines, and {path} is plain text; leave it out")
        self.path, self.fields = path, fields
        self.joined, self.unread, self.empty = dict[str, None](), set[str](), 0

    def _of_fields(self, record: dict[str, Any]) -> str:
        single = [(name,) for name in ("text", "messages", "content") if name in record]
        if names := (*single, pair_in(record))[0]:
            self.unread |= record.keys() - set(names)
            return _strings([record[name] for name in names], numbers=True)
        texts = {name: text for name, value in record.items() if (text := _strings(value))}
        self.joined |= dict.fromkeys(texts)
        self.unread |= record.keys() - texts.keys()
        return "\n".join(texts.values())

    def of(self, place: str, record: object) -> str:
        if self.fields:
            text = _strings(named(place, record, self.fields), numbers=True)
        else:
            text = self._of_fields(filled(record)) if isinstance(record, dict) else _strings(record)
        self.empty += not text
        return checked(place, "the text", text)

    def __iter__(self) -> Iterator[str]:
        return filter(None, (self.of(*each) for each in reading.records(self.path)))

    def report(self, say: Callable[[str], None] = note) -> None:
        if self.joined:
            say(f"{self.path}: the text is these fields, joined: {', '.join(self.joined)}. --fields names others.")
        if self.unread:
            say(f"{self.path}: these fields are not read: {', '.join(sorted(self.unread))}.")
        if self.empty:
            say(f"{self.path}: {self.empty:,} of its records have no text, and are left out.")


def documents(path: Path | None, fields: Sequence[str] | None = None) -> list[str]:
    """With no path, Python's language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return list(dict.fromkeys(topics.values()))
    reading.check_size(path)
    if not (found := list(texts := Texts(path, fields))):
        raise UsageError(f"{path} has no text in it")
    texts.report()
    return found
