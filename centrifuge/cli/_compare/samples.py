"""The samples of `centrifuge compare`: the user's texts, or prompts with answers."""

import functools
import hashlib
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from centrifuge.cli._shared import chats, layouts, reading, templates, tokenizing
from centrifuge.cli._shared.chats import Chat
from centrifuge.cli._shared.errors import UsageError

_SHAPES = '{"text": ...}, {"prompt": ..., "answer": ...} or {"messages": [...]}'
_MOST_SAMPLES = 200_000  # of a file
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)")

Note = Callable[[str], None]


class Entry(NamedTuple):
    """A text; or a prompt and the answers that count as right; or a chat, whose last message is the answer."""

    place: str
    text: str | Chat
    answers: tuple[str, ...] = ()

    @property
    def is_question(self) -> bool:
        return bool(self.answers) or isinstance(self.text, Chat)


@dataclass(frozen=True, slots=True)
class Sample:
    """Each window is read from an empty cache. A prompt's tokens are not scored."""

    place: str
    windows: list[Sequence[int]]  # arrays, as a list takes ten times the memory
    prompt: int = 0
    answers: tuple[str, ...] = ()
    new_tokens: int = 0


def _last_number(text: str) -> Decimal | None:
    return next((Decimal(x.replace(",", "")) for x in reversed(_NUMBER.findall(text))), None)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def is_right(reply: str, answers: tuple[str, ...], match: str) -> bool:
    """Case, spacing and how accents are encoded do not count.

    An answer must be whole: 1 is not in 12, -1 or 1.5, though it is 1.0.
    """
    if match == "number":
        return _last_number(reply) in set(map(_last_number, answers)) - {None}
    reply, *wanted = (" ".join(_folded(x).split()) for x in (reply, *answers))
    for answer in wanted:
        before = r"(?<!\w)(?<!\d[.,])" * bool(re.match(r"\w", answer[0], re.ASCII)) + "(?<!-)" * answer[0].isdigit()
        after = r"(?!\w)" * bool(re.match(r"\w", answer[-1], re.ASCII)) + r"(?![.,]\d)" * answer[-1].isdigit()
        after = r"(?:\.0+)?" * bool(re.fullmatch(r"-?\d+", answer)) + after
        if (re.match if match == "start" else re.search)(before + re.escape(answer) + after, reply, re.ASCII):
            return True
    return False


def _string(place: str, name: str, value: object) -> str:
    if not isinstance(text := layouts.written(value), str) or not text or text.isspace():
        raise UsageError(f"{place}: {name} must be a string with some text; got {value!r:.60}")
    return layouts.checked(place, name, text)


def _of_chat(chat: Chat) -> Entry:
    while chat.messages[-1].get("weight") == 0 and len(chat.messages) > 1:  # OpenAI's mark of a turn not to be learned
        turns = [number for number, x in enumerate(chat.messages[:-1], 1) if x["role"] == "assistant"]
        if not turns:
            raise UsageError(f"{chat.place}: each answer has the weight 0, so none is right; leave the record out")
        del chat.messages[turns[-1] :]
    *earlier, last = chat.messages
    if not earlier or last["role"] != "assistant":
        raise UsageError(f"{chat.place}: the messages must be a prompt, and then the assistant's answer")
    if chat.media:
        raise UsageError(f"{chat.place} has an image or a sound, and compare reads text alone; leave such records out")
    answers = () if last.get("tool_calls") else (_string(chat.place, "the answer", chats.text_of(last)),)
    return Entry(chat.place, chat, answers)


def _usual(record: dict[str, Any]) -> tuple[str, ...]:
    return layouts.pair_in(record) or tuple(name for name in (*layouts.CHATS, "text") if name in record)[:1]


def _entry(place: str, given: dict[str, Any], fields: list[str] | None) -> tuple[Entry, set[str]]:
    """The record's entry, and the fields that it used."""
    record = layouts.filled(given)
    if not (names := layouts.named(place, given, fields) if fields else _usual(record) or _usual(given)):
        raise UsageError(f"{place}: expected {_SHAPES}; or name its fields with --fields")
    if absent := [name for name in names if name not in record]:
        raise UsageError(f"{place}: {absent[0]} is empty; fill it, or leave the record out")
    layouts.check_readable(place, record, names)
    first, last = record[names[0]], record[names[-1]]
    if len(names) == 2 and not chats.is_chat(last):
        answers = tuple(_string(place, names[1], x) for x in (last if isinstance(last, list) else [last]))
        chat = layouts.chat_in(place, record | {names[1]: answers[0]}, names)
        entry = Entry(place, _of_chat(chat).text if chat else _string(place, names[0], first), answers)
    else:
        chat = layouts.chat_in(place, record, names)
        entry = _of_chat(chat) if chat else Entry(place, _string(place, names[0], first))
    return entry, {*names, *(chat.fields if chat else ())}


def _digest(text: str) -> tuple[bytes, int]:
    """The same however its accents are encoded, and its length in bytes. A long text is not copied whole."""
    digest, length = hashlib.sha256(), 0
    for start in range(0, len(text), 2**20):
        digest.update(piece := unicodedata.normalize("NFC", text[start : start + 2**20]).encode())
        length += len(piece)
    return digest.digest(), length


def _prose(path: Path) -> Iterator[Entry]:
    for place, text in reading.records(path):
        yield from [Entry(place, re.sub(r"\n\s*\n", "\n", text))] if text else ()


def read(path: Path, limit: int | None, match: str | None, note: Note, fields: list[str] | None = None) -> list[Entry]:
    if fields and (len(fields) > 2 or reading.is_text(path)):
        raise UsageError("--fields names a text, or a prompt and its answer, in a file of records")
    found: dict[object, Entry] = dict(enumerate(_prose(path) if reading.is_text(path) else ()))
    unused: set[str] = set()
    repeats = empty = size = 0
    records = () if reading.is_text(path) else layouts.records(path, fields)
    for place, given in records:
        record = layouts.standard(place, given, fields)
        if not fields and _usual(record) == ("text",) and "text" not in layouts.filled(record):
            empty += 1
            continue
        entry, used = _entry(place, record, fields)
        if found and entry.is_question != next(iter(found.values())).is_question:
            raise UsageError(f"{place}: this file has both texts and prompts; give each kind a file of its own")
        if match == "number" and entry.is_question and None in map(_last_number, entry.answers or [""]):
            raise UsageError(f"{place}: the answer has no number, which --match number needs")
        unused |= layouts.filled(record).keys() - used
        asked = entry.text if isinstance(entry.text, str) else repr((entry.text.messages[:-1], entry.text.options))
        key, length = _digest(asked)
        if (size := size + length + sum(map(len, entry.answers))) > reading.LIMIT or len(found) == _MOST_SAMPLES:
            raise UsageError(
                f"{path} has over {reading.LIMIT >> 20} MiB of text or {_MOST_SAMPLES:,} samples, which would all be "
                "held; pass --limit"
            )
        repeats += found.setdefault(key, entry) is not entry
        if len(found) == limit:
            break
    if not found:
        raise UsageError(f"{path} has no text in it")
    if repeats:
        note(f"{path}: left out {repeats} that repeat an earlier text or prompt, as they are no new evidence.")
    if empty:
        note(f"{path}: {empty:,} of its records have no text, and are left out.")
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
        """A text that is too long is read no further than shows that."""
        return list(tokenizing.first(self.tokenizer, text, min(self.longest, 2**21) + 2**16))

    def _windows(self, place: str, text: str, most: int | None = None) -> list[Sequence[int]]:
        size = self.tokens - len(self._start)
        ids, start = array("i", tokenizing.first(self.tokenizer, text, most and most * size)), array("i", self._start)
        if len(start + ids[:2]) < 2:
            raise UsageError(f"{place}: a text needs at least two tokens, so that one can be predicted")
        return [x for first in range(0, len(ids), size) if len(x := start + ids[first : first + size]) > 1]

    def _in_template(self, entry: Entry) -> tuple[str, tuple[str, ...]]:
        """The prompt and its answers. That of a tool call is what the template makes of it."""
        if not isinstance(chat := entry.text, Chat):
            chat = Chat(entry.place, [{"role": "user", "content": chat}, {}])
        prompt = layouts.checked(entry.place, "a message", templates.rendered(chat, self.tokenizer, is_prompt=True))
        if entry.answers:
            return prompt, entry.answers
        whole = layouts.checked(entry.place, "a message", templates.rendered(chat, self.tokenizer))
        if not whole.startswith(prompt):
            raise UsageError(f"{entry.place}: in the model's chat template, this tool call does not follow its prompt")
        call = self.tokenizer.decode(self._ids(whole[len(prompt) :]), skip_special_tokens=True)
        return prompt, (_string(entry.place, "the tool call, in the chat template,", call.strip()),)

    def _pair(self, entry: Entry) -> Sample:
        place, prompt, answers = entry
        if isinstance(prompt, Chat) and prompt.is_plain and not templates.has_template(self.tokenizer):
            prompt = layouts.checked(place, "the prompt", "\n".join(map(chats.text_of, prompt.messages[:-1])) + "\n")
        if isinstance(prompt, str) and not self.chat:
            start, gap = self._start, " " * (not prompt[-1].isspace() and not answers[0][0].isspace())
        else:
            start, gap, (prompt, answers) = [], "", self._in_template(entry)
        asked, whole = self._ids(prompt), self._ids(prompt + gap + answers[0])
        told = whole[len(asked) :] if whole[: len(asked)] == asked else self._ids(gap + answers[0])
        asked = start + asked
        if (count := len(asked) + len(told)) > self.longest:
            more = "over " * (count >= self.longest + 2**16)
            raise UsageError(f"{place} has {more}{count:,} tokens, and the model takes {self.longest:,}; shorten it")
        needed = max(len(self._ids(x)) for x in answers)
        new = self.new_tokens or (needed + 8 if self.match == "start" else 2 * needed + 64)
        return Sample(place, [array("i", asked + told)], len(asked), answers, min(new, self.longest - len(asked)))

    def samples(self, path: Path, entries: list[Entry], limit: int | None) -> Iterator[Sample]:
        for entry in entries:
            if entry.is_question:
                yield self._pair(entry)
            elif not reading.is_text(path):
                yield Sample(entry.place, self._windows(entry.place, str(entry.text)))
            else:
                for number, window in enumerate(self._windows(entry.place, str(entry.text), limit), 1):
                    yield Sample(f"{path}, passage {number}", [window])
