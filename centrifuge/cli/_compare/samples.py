"""The samples of `centrifuge compare`: the user's texts, or prompts with answers."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from centrifuge.cli._shared import layouts, reading
from centrifuge.cli._shared.errors import UsageError

_SHAPES = '{"text": ...}, {"prompt": ..., "answer": ...} or {"messages": [...]}'
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)")

Note = Callable[[str], None]


class Entry(NamedTuple):
    """A text, or else a prompt and the answers that count as right."""

    place: str
    text: str | list[dict[str, Any]]
    answers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sample:
    """Each window is read from an empty cache. A prompt's tokens are not scored."""

    place: str
    windows: list[list[int]]
    prompt: int = 0
    answers: tuple[str, ...] = ()
    new_tokens: int = 0


def _last_number(text: str) -> Decimal | None:
    return next((Decimal(x.replace(",", "")) for x in reversed(_NUMBER.findall(text))), None)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def is_right(reply: str, answers: tuple[str, ...], match: str) -> bool:
    """Case, spacing and how accents are encoded do not count.

    An answer must be whole: 1 is not in 12, -1 or 1.5.
    """
    if match == "number":
        return _last_number(reply) in set(map(_last_number, answers)) - {None}
    reply, *wanted = (" ".join(_folded(x).split()) for x in (reply, *answers))
    for answer in wanted:
        before = r"(?<!\w)(?<!\d[.,])" * bool(re.match(r"\w", answer[0], re.ASCII)) + "(?<!-)" * answer[0].isdigit()
        after = r"(?!\w)" * bool(re.match(r"\w", answer[-1], re.ASCII)) + r"(?![.,]\d)" * answer[-1].isdigit()
        if (re.match if match == "start" else re.search)(before + re.escape(answer) + after, reply, re.ASCII):
            return True
    return False


def _string(place: str, name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{place}: {name} must be a string with some text; got {value!r:.60}")
    return layouts.checked(place, name, value)


def _messages(place: str, given: object) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not given or not all(isinstance(x, dict) for x in given):
        raise UsageError(f"{place}: expected a list of messages, each with a role and content")
    for message, name in itertools.product(given, ("role", "content")):
        _string(place, f"a message's {name}", message.get(name))
    return given


def _entry(place: str, record: Any, fields: list[str] | None) -> tuple[Entry, set[str]]:
    """Also returns the fields that it used."""
    record = {"text": record} if isinstance(record, str) else record if isinstance(record, dict) else {}
    if fields and len(found := layouts.named(place, record, fields)) == 1:
        return _entry(place, {"messages" if isinstance(found[0], list) else "text": found[0]}, None)[0], set(fields)
    filled = layouts.filled(record)
    record = filled if layouts.pair_in(filled) or filled.keys() & {"text", "messages"} else record
    if names := fields or layouts.pair_in(record):
        asks, tells = names
        prompt, answers = record[asks], record[tells] if isinstance(record[tells], list) else [record[tells]]
        answers = [
            x.get("content") if isinstance(x, dict) else str(x) if isinstance(x, int | float) else x for x in answers
        ]
        prompt = _messages(place, prompt) if isinstance(prompt, list) else _string(place, asks, prompt)
        return Entry(place, prompt, tuple(_string(place, tells, x) for x in answers or [None])), {asks, tells}
    if "messages" in record:
        *earlier, last = _messages(place, record["messages"])
        if not earlier or last["role"] != "assistant":
            raise UsageError(f"{place}: the messages must be a prompt, and then the assistant's answer")
        return Entry(place, earlier, (last["content"],)), {"messages"}
    if "text" in record:
        return Entry(place, _string(place, "text", record["text"])), {"text"}
    raise UsageError(f"{place}: expected {_SHAPES}; or name its fields with --fields")


def read(path: Path, limit: int | None, match: str | None, note: Note, fields: list[str] | None = None) -> list[Entry]:
    if fields and (len(fields) > 2 or not reading.is_json_lines(path)):
        raise UsageError("--fields names a text, or a prompt and its answer, in JSON Lines")
    is_prose = not reading.is_json_lines(path)
    found: dict[str, Entry] = {}
    unused: set[str] = set()
    repeats = 0
    for place, record in reading.records(path):
        if is_prose:
            text = "\n".join(line for line in str(record).split("\n") if line.strip())
            found = {text: Entry(place, text)} if text else {}
            break
        entry, used = _entry(place, record, fields)
        if found and bool(entry.answers) != bool(next(iter(found.values())).answers):
            raise UsageError(f"{place}: this file has both texts and prompts; give each kind a file of its own")
        if match == "number" and None in map(_last_number, entry.answers):
            raise UsageError(f"{place}: the answer has no number, which --match number needs")
        if isinstance(record, dict):
            unused |= record.keys() - used
        repeats += found.setdefault(unicodedata.normalize("NFC", repr(entry.text)), entry) is not entry
        if len(found) == limit:
            break
    if not found:
        raise UsageError(f"{path} has no text in it")
    if repeats:
        note(f"{path}: left out {repeats} that repeat an earlier text or prompt, as they are no new evidence.")
    if unused:
        note(f"{path}: these fields are not read: {', '.join(sorted(unused))}.")
    return list(found.values())


@dataclass
class Encoder:
    """Turns entries into samples that fit both models."""

    tokenizer: Any
    longest: int
    tokens: int
    chat: bool
    match: str
    new_tokens: int | None

    @functools.cached_property
    def _start(self) -> list[int]:
        """The token that the tokenizer puts before a text, if any."""
        return [x for x in self.tokenizer.encode("a")[:1] if x == self.tokenizer.bos_token_id]

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _windows(self, place: str, text: str) -> list[list[int]]:
        ids, size = self._ids(text), self.tokens - len(self._start)
        if len(self._start + ids[:2]) < 2:
            raise UsageError(f"{place}: a text needs at least two tokens, so that one can be predicted")
        return [x for start in range(0, len(ids), size) if len(x := self._start + ids[start : start + size]) > 1]

    def _in_template(self, place: str, prompt: str | list[dict[str, Any]]) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(f"{place}: the model has no chat template; use plain prompts, without --chat")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise UsageError(f"{place}: the model's chat template refuses these messages ({error})") from None

    def _pair(self, entry: Entry) -> Sample:
        place, prompt, (answer, *_) = entry
        if isinstance(prompt, str) and not self.chat:
            start, gap = self._start, " " * (not prompt[-1].isspace() and not answer[0].isspace())
        else:
            start, gap, prompt = [], "", self._in_template(place, prompt)
        asked, whole = self._ids(prompt), self._ids(prompt + gap + answer)
        told = whole[len(asked) :] if whole[: len(asked)] == asked else self._ids(gap + answer)
        asked = start + asked
        if len(asked) + len(told) > self.longest:
            raise UsageError(
                f"{place} has {len(asked) + len(told):,} tokens, and the model takes {self.longest:,}; shorten it"
            )
        needed = max(len(self._ids(x)) for x in entry.answers)
        new = self.new_tokens or (needed + 8 if self.match == "start" else 2 * needed + 64)
        return Sample(place, [asked + told], len(asked), entry.answers, min(new, self.longest - len(asked)))

    def samples(self, path: Path, entries: list[Entry], limit: int | None) -> Iterator[Sample]:
        is_prose = not reading.is_json_lines(path)
        for entry in entries:
            if entry.answers:
                yield self._pair(entry)
            elif not is_prose:
                yield Sample(entry.place, self._windows(entry.place, str(entry.text)))
            else:
                text = str(entry.text)[: limit and 64 * limit * self.tokens]
                for number, window in enumerate(self._windows(entry.place, text)[:limit], 1):
                    yield Sample(f"{path}, passage {number}", [window])
