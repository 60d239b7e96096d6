"""The usual layouts of a record, read by their fields' names."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from centrifuge.cli._shared import cells, chats, reading, templates
from centrifuge.cli._shared.chats import Chat
from centrifuge.cli._shared.errors import UsageError, note

_PROMPTS, _ANSWERS = ("prompt", "question"), ("answer", "completion")
CHATS = "messages", "conversations"
_SINGLE = "text", *CHATS, "content"
_KNOWN = {*_PROMPTS, *_ANSWERS, *_SINGLE, "instruction"}
_ALPACA_INPUTS, _ALPACA_OUTPUTS = ("input", "context"), ("output", "response")
_IN_ANY_CASE = {*_KNOWN, *_ALPACA_INPUTS, *_ALPACA_OUTPUTS, "history", "chosen", "rejected", *chats.BESIDE}


class _PlainTurns(list[chats.Message]):
    """The messages that are made of an Alpaca record."""


def checked(place: str, name: str, text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{place}: {name} has half of a surrogate pair, which is no character; remove it")
    return text


def with_known_names(record: Any) -> dict[str, Any]:
    """A string is a text, and a list a chat. A spreadsheet's headings may have capitals."""
    if not isinstance(record, dict):
        return {"messages": record} if isinstance(record, list) else {"text": record} if isinstance(record, str) else {}
    return {name.lower() if name.lower() in _IN_ANY_CASE - record.keys() else name: x for name, x in record.items()}


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, []) or (isinstance(value, float) and math.isnan(value))


def filled(record: dict[str, Any]) -> dict[str, Any]:
    """A data set that joins several layouts has null in the others' fields, pandas has NaN, and a table nothing."""
    return {name: x for name, x in record.items() if not _is_blank(x)}


def pair_in(record: Collection[str]) -> tuple[str, ...]:
    """The names of a prompt and of its answer, or none."""
    found = tuple(next((name for name in names if name in record), "") for names in (_PROMPTS, _ANSWERS))
    return found if all(found) else ()


def named(place: str, record: dict[str, Any], fields: Sequence[str]) -> tuple[str, ...]:
    """The record's own names for those of --fields."""
    names = tuple(name if name in record or name.lower() not in record else name.lower() for name in fields)
    if absent := [name for name in names if name not in record]:
        raise UsageError(f"{place} has no {absent[0]}, which --fields names; it has {', '.join(record) or 'no fields'}")
    return names


def written(value: object) -> object:
    """A number as text. pandas makes 4 a float in a column with a gap."""
    if isinstance(value, float) and math.isfinite(value):
        return str(int(value) if value.is_integer() else value)
    return str(value) if isinstance(value, int) else value


def check_readable(place: str, record: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if isinstance(cell := record.get(name), cells.Unreadable):
            raise UsageError(
                f"{place}: {name} looks like a list, but {cell.cause}. Save the data as JSON Lines, as by to_json"
            )


def _is_alpaca(names: Collection[str]) -> bool:
    return "instruction" in names and any(name in names for name in _ALPACA_OUTPUTS)


def _is_a_preference(names: Collection[str]) -> bool:
    """In OpenAI's layout."""
    return "input" in names and "preferred_output" in names


def _from_alpaca(place: str, given: dict[str, Any]) -> dict[str, Any]:
    """A chat, as LLaMA-Factory makes one of it."""
    inputs = [name for name in _ALPACA_INPUTS if name in given][:1]
    output = next(name for name in _ALPACA_OUTPUTS if name in given)
    names, record = ["system", "history", "instruction", *inputs, output], filled(given)
    check_readable(place, record, names)
    history = record.get("history", [])
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UsageError(f"{place}: history must be a list of pairs, each a prompt and its answer")
    prompt = _strings([record.get(name) for name in ("instruction", *inputs)], numbers=True)
    turns = [("system", record["system"])] if "system" in record else []
    for asked, answered in (*history, (prompt, record.get(output, ""))):
        turns += [("user", asked), ("assistant", answered)]
    messages = _PlainTurns({"role": role, "content": written(text)} for role, text in turns)
    return {name: x for name, x in given.items() if name not in names} | {"messages": messages}


def _from_preference(place: str, given: dict[str, Any]) -> dict[str, Any]:
    """The chat that ends with the preferred answer."""
    check_readable(place, given, ("input", "preferred_output"))
    others = dict(given)
    prompt, answer = others.pop("input"), others.pop("preferred_output")
    if not (isinstance(prompt, dict) and chats.is_chat(prompt.get("messages")) and chats.is_chat(answer)):
        raise UsageError(f"{place}: input must hold messages, and preferred_output must be a list of messages")
    return others | prompt | {"messages": prompt["messages"] + answer}


def standard(place: str, given: Any, fields: Sequence[str] | None) -> dict[str, Any]:
    """The record under the usual names. Unless `fields` are named, a layout that stands for a chat becomes one."""
    record = with_known_names(given)
    names = filled(record).keys()
    if fields or pair_in(names) or not names.isdisjoint(_SINGLE):
        return record
    if _is_alpaca(record):
        return _from_alpaca(place, record)
    return _from_preference(place, record) if _is_a_preference(record) else record


def records(path: Path, fields: Sequence[str] | None, others: Sequence[set[str]] = ()) -> reading.Records:
    """A table's header is the first row that has the `fields`, or without them the columns of a layout.

    `others` are the columns of more layouts.
    """

    def is_header(given: list[str]) -> bool:
        names = {name.lower() for name in given}
        if fields:
            return all(name.lower() in names for name in fields)
        if any(columns <= names for columns in others):
            return True
        has_single = not names.isdisjoint((*_SINGLE, "input_ids"))
        return has_single or bool(pair_in(names)) or _is_alpaca(names) or _is_a_preference(names)

    return reading.records(path, is_header)


def chat_in(place: str, record: dict[str, Any], names: Sequence[str]) -> Chat | None:
    """The chat in these fields, if they hold one.

    Where one of a prompt and its answer is a list of messages, the other is a turn too.
    """
    values = [record[name] for name in names if name in record]
    if not (any(map(chats.is_chat, values)) or any(name in CHATS for name in names if name in record)):
        return None
    check_readable(place, record, (*names, *chats.BESIDE))
    if len(values) == 2:
        pairs = zip(("user", "assistant"), values, strict=True)
        values = [x if isinstance(x, list) else [{"role": role, "content": written(x)}] for role, x in pairs]
    chat = Chat.of(place, [x for value in values for x in (value if isinstance(value, list) else [value])], record)
    chat.is_plain = isinstance(values[0], _PlainTurns)
    return chat


def _strings(value: object, numbers: bool = False) -> str:
    if isinstance(value, str) or (numbers and isinstance(value := written(value), str)):
        return str(value)
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return "\n".join(filter(None, (_strings(x, numbers) for x in values)))


def _is_a_continuation(record: dict[str, Any], names: list[str]) -> bool:
    """Whether the record has its own space between a prompt and its completion, as OpenAI's layout asks for."""
    if names != ["prompt", "completion"] or not all(isinstance(record[name], str) for name in names):
        return False
    return bool(record["prompt"][-1].isspace() or record["completion"][0].isspace())


def _holds_records(value: object) -> bool:
    """Whether a field holds records, as in {"data": [...]}, or is a column as pandas writes them by default."""
    is_column = isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))
    return is_column or (isinstance(value, list) and any(isinstance(x, dict) and _KNOWN & x.keys() for x in value))


class Texts:
    """Gives the text of each record of one file, and notes at the end what it guessed or left out."""

    def __init__(self, path: Path, fields: Sequence[str] | None, tokenizer: Callable[[], Any] = lambda: None) -> None:
        if fields and reading.is_text(path):
            raise UsageError(f"--fields names the fields of records, and {path} is plain text; leave it out")
        self.path, self.fields, self.tokenizer = path, fields, tokenizer
        self.joined, self.unread = dict[str, None](), set[str]()
        self.empty = self.media = self.without_template = 0

    def _names(self, place: str, given: dict[str, Any], record: dict[str, Any]) -> tuple[str, ...]:
        if self.fields:
            return named(place, given, self.fields)
        single = [(name,) for name in _SINGLE if name in record]
        if names := (*single, pair_in(record))[0] or pair_in(given):
            return names
        if len(given) == 1 and reading.is_table(self.path) and not _KNOWN & given.keys():
            raise UsageError(
                f"{self.path} has no line with columns that we know, such as text; name yours with --fields"
            )
        if any(name in given for name in _SINGLE):
            return ()
        names = tuple(name for name, value in record.items() if _strings(value))
        self.joined |= dict.fromkeys(names)
        return names

    def of(self, place: str, given: object) -> tuple[str, bool]:
        """The record's text, and whether that is in the chat template, which has put in all special tokens."""
        record = filled(given := standard(place, given, self.fields))
        names = [name for name in self._names(place, given, record) if name in record]
        check_readable(place, record, names)
        if nested := [name for name in names if _holds_records(record[name]) and not chats.is_chat(record[name])]:
            raise UsageError(f"{place} has records within {nested[0]}; save them as an array, as by orient='records'")
        chat = chat_in(place, record, names) if len(names) <= 2 else None
        self.unread |= record.keys() - {*names, *(chat.fields if chat else ())} if not self.fields else set()
        has_template = chat is not None and templates.has_template(self.tokenizer())
        if chat is None and _is_a_continuation(record, names):
            text = record["prompt"] + record["completion"]
        elif chat is None:
            text = _strings([record[name] for name in names], numbers=True)
        elif has_template:
            text = templates.rendered(chat, self.tokenizer())
        elif any(message.get("tool_calls") for message in chat.messages):
            raise UsageError(f"{place} has tool calls, and the model has no chat template for them; use another model")
        else:
            text = "\n".join(filter(None, map(chats.text_of, chat.messages)))
            self.without_template += 1
        self.empty, self.media = self.empty + (not text), self.media + (chat.media if chat else 0)
        return checked(place, "the text", text), has_template

    def __iter__(self) -> Iterator[str]:
        return filter(None, (self.of(*each)[0] for each in records(self.path, self.fields)))

    def report(self, say: Callable[[str], None] = note) -> None:
        if self.joined:
            say(f"{self.path}: the text is these fields, joined: {', '.join(self.joined)}. --fields names others.")
        if self.unread:
            say(f"{self.path}: these fields are not read: {', '.join(sorted(self.unread))}.")
        if self.empty:
            say(f"{self.path}: {self.empty:,} of its records have no text, and are left out.")
        if self.without_template:
            say(f"{self.path}: the model has no chat template, so each chat is its messages' contents, joined.")
        if self.media:
            say(f"{self.path}: {self.media:,} parts of its messages are not text, and are left out.")


def documents(
    path: Path | None, fields: Sequence[str] | None = None, tokenizer: Any = None, enough: float = math.inf
) -> list[str]:
    """The first ones that have `enough` characters. With no path, Python's language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return list(dict.fromkeys(topics.values()))
    found, length = [], 0
    for text in (texts := Texts(path, fields, lambda: tokenizer)):
        found.append(text)
        if (length := length + len(text)) >= enough:
            break
    if not found:
        raise UsageError(f"{path} has no text in it")
    texts.report()
    return found
