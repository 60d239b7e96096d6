"""A record's token ids, as TRL's trainers would make them."""

import dataclasses
import enum
from pathlib import Path
from typing import Any

from centrifuge.cli._shared import chats, layouts, templates
from centrifuge.cli._shared.errors import UsageError

Sample = list[list[int]]  # a text or a prompt; or the chosen sequence and the rejected one


class Kind(enum.Enum):
    TEXTS = "texts or chats"
    PAIRS = "preference pairs"
    PROMPTS = "prompts"


def kind_of(record: Any, generates: bool) -> Kind:
    if generates:
        return Kind.PROMPTS
    names = layouts.filled(layouts.with_known_names(record)).keys()
    return Kind.PAIRS if {"chosen", "rejected"} <= names else Kind.TEXTS


class Samples:
    def __init__(self, path: Path, fields: list[str] | None, tokenizer: Any, kind: Kind, longest: int | None) -> None:
        self.texts = layouts.Texts(path, fields, lambda: tokenizer)
        self._fields = fields
        self._tokenizer = tokenizer
        self._kind = kind
        self._longest = longest

    def _ids(self, text: str, is_chat: bool, ends: bool) -> list[int]:
        """A chat's template has put in all special tokens."""
        ids = list(self._tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False))
        end = self._tokenizer.eos_token_id
        if ends and not is_chat and end is not None and ids[-1:] != [end]:
            ids.append(end)
        return ids[: self._longest]

    def _text(self, place: str, record: Any) -> Sample:
        if isinstance(record, dict) and "input_ids" in record:
            ids = record["input_ids"]
            if not (isinstance(ids, list) and all(type(x) is int and 0 <= x < 2**31 for x in ids)):
                raise UsageError(f"{place}: input_ids must list whole numbers from 0 up")
            return [ids[: self._longest]] if ids else []
        if isinstance(record, dict) and layouts.filled(record).keys() == {"prompt"} and not self._fields:
            raise UsageError(f"{place} has a prompt and no answer; pass --generations and --completion-length")
        text, is_chat = self.texts.of(place, record)
        return [self._ids(text, is_chat, ends=True)] if text else []

    def _pair(self, place: str, record: Any) -> Sample:
        given = layouts.filled(layouts.with_known_names(record))
        if not {"chosen", "rejected"} <= given.keys():
            raise UsageError(f"{place} lacks chosen or rejected, which the first record has")
        layouts.check_readable(place, given, ("prompt", "chosen", "rejected"))
        beside = {name: given[name] for name in chats.BESIDE if name in given}
        prompt = given.get("prompt", "")
        found = []
        for answer in (given["chosen"], given["rejected"]):
            if chats.is_chat(answer) and len(answer) > 1 and not chats.is_chat(prompt):  # it holds its own prompt
                one = {"messages": answer}
            elif chats.is_chat(answer) or chats.is_chat(prompt):
                one = {"prompt": prompt, "completion": answer}
            else:
                one = {"text": f"{layouts.written(prompt)}{layouts.written(answer)}"}
            found += self._text(place, one | beside)
        return found

    def _prompt(self, place: str, record: Any) -> Sample:
        given = layouts.filled(layouts.standard(place, record, self._fields))
        names = layouts.named(place, given, self._fields) if self._fields else ("prompt", "question", *layouts.CHATS)
        name = next((name for name in names if name in given), None)
        if name is None:
            raise UsageError(f"{place} has no prompt; name its field with --fields")
        layouts.check_readable(place, given, [name])
        chat = layouts.chat_in(place, given, [name])
        if chat is None:
            return [self._ids(layouts.checked(place, name, str(layouts.written(given[name]))), False, ends=False)]
        if chat.messages[-1]["role"] != "assistant":  # whose turn the model will write
            chat = dataclasses.replace(chat, messages=[*chat.messages, {"role": "assistant", "content": ""}])
        return [self._ids(templates.rendered(chat, self._tokenizer, is_prompt=True), True, ends=False)]

    def of(self, records: list[tuple[str, Any]]) -> list[Sample]:
        """Records with no text are left out."""
        read = {Kind.TEXTS: self._text, Kind.PAIRS: self._pair, Kind.PROMPTS: self._prompt}[self._kind]
        samples = (read(place, record) for place, record in records)
        return [sample for sample in samples if sample and all(sample)]
