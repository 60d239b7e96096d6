"""A chat's text in a model's chat template. Templates pass over what they do not know, so each turn is looked for."""

import contextlib
import copy
import json
import re
from typing import Any, NamedTuple

from jinja2 import TemplateError

from centrifuge.cli._shared.chats import Chat, Message, function_of, text_of
from centrifuge.cli._shared.errors import UsageError, note_once

_REFUSALS = TemplateError, TypeError, ValueError
_REASONING = "reasoning_content", "reasoning", "thinking"
_PLACE_IN_FILE = re.compile(r"(, (line|record) \d+)+$")


class _Piece(NamedTuple):
    """A text that the template should write. It stands in `owner[key]`."""

    owner: dict[str, Any]
    key: str
    name: str
    is_needed: bool = True  # or else its turn is still there without it


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def _takes_parts(tokenizer: Any) -> bool:
    try:
        chats = [[{"role": "user", "content": x}] for x in ("a", [{"type": "text", "text": "a"}])]
        return len({tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats}) == 1
    except (TemplateError, TypeError):
        return False


def _fitted(tokenizer: Any, messages: list[Message]) -> list[Message]:
    """A copy, without the forms that this template does not know."""
    messages = copy.deepcopy(messages)
    joins_parts = any(isinstance(x["content"], list) for x in messages) and not _takes_parts(tokenizer)
    for message in messages:
        if joins_parts:
            message["content"] = text_of(message)
        if message["role"] == "developer" and "developer" not in str(tokenizer.chat_template):
            message["role"] = "system"  # for which it is OpenAI's newer name
    return messages


def _with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """OpenAI keeps a call's arguments as a string of JSON, which most templates would put in quotes once more."""
    messages = copy.deepcopy(messages)
    for function in (function_of(call) for message in messages for call in message.get("tool_calls", ())):
        if isinstance(function.get("arguments"), str):
            with contextlib.suppress(ValueError):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    return messages


def _pieces(messages: list[Message], options: dict[str, Any]) -> list[_Piece]:
    found = []
    for number, message in enumerate(messages, 1):
        turn, calls = f"message {number} ({message['role']})", message.get("tool_calls", ())
        content = message["content"]
        texts = [(message, "content")] if isinstance(content, str) else [(part, "text") for part in content]
        name = f"the text beside the tool call of {turn}" if calls else turn
        found += [_Piece(owner, key, name, is_needed=not calls) for owner, key in texts if owner[key].strip()]
        found += [_Piece(function_of(call), "name", f"a tool call of {turn}") for call in calls]
    tools = [x for x in map(function_of, options.get("tools", ())) if x and isinstance(x.get("name"), str)]
    return found + [_Piece(tool, "name", f"the tool {tool['name']}") for tool in tools]


def _left_out(tokenizer: Any, messages: list[Message], options: dict[str, Any], text: str) -> list[_Piece]:
    """Writes the chat again with a mark after each piece. A template may trim or escape one, or two may be equal."""
    messages, options = copy.deepcopy(messages), copy.deepcopy(options)
    pieces = _pieces(messages, options)
    originals = [piece.owner[piece.key].strip() for piece in pieces]
    marks = [f"zqmark{number}zq" for number in range(len(pieces))]
    for piece, mark in zip(pieces, marks, strict=True):
        piece.owner[piece.key] += mark
    try:
        written = set(re.findall(r"zqmark\d+zq", tokenizer.apply_chat_template(messages, **options).lower()))
    except _REFUSALS:  # it checks the values that the marks have changed
        return [piece for piece, original in zip(pieces, originals, strict=True) if original not in text]
    return [piece for piece, mark in zip(pieces, marks, strict=True) if mark not in written]


def _reasoning_of(message: Message) -> str:
    given = next((message[name] for name in _REASONING if isinstance(message.get(name), str)), "")
    before, end, _ = text_of(message).partition("</think>")
    return (given or (before.rpartition("<think>")[2] if end else "")).strip()


def _note_part(place: str, kind: str, part: str) -> None:
    message = f"{place}: the model's chat template leaves out {part}, as it does in training. Later ones are not named."
    note_once((_PLACE_IN_FILE.sub("", place), kind), message)


def _check_written(place: str, tokenizer: Any, messages: list[Message], options: dict[str, Any], text: str) -> None:
    for piece in _left_out(tokenizer, messages, options, text):
        if piece.is_needed:
            raise UsageError(
                f"{place}: the model's chat template would leave out {piece.name}. Use a model whose template has a "
                "place for it, or take it out of the data"
            )
        _note_part(place, "text beside a call", piece.name)
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant" and _reasoning_of(message) not in text:
            _note_part(place, "reasoning", f"the reasoning of message {number}")


def rendered(chat: Chat, tokenizer: Any, is_prompt: bool = False) -> str:
    """As a prompt, the text ends where the chat's last turn, the assistant's, would begin."""
    if not has_template(tokenizer):
        raise UsageError(f"{chat.place}: the model has no chat template; use plain prompts, without --chat")
    given = _fitted(tokenizer, chat.messages[:-1] if is_prompt else chat.messages)
    options = chat.options | {"tokenize": False, "add_generation_prompt": is_prompt}
    refusals = []
    for messages in (_with_parsed_arguments(given), given):  # a few templates take the arguments only as a string
        try:
            text = str(tokenizer.apply_chat_template(messages, **options))
        except _REFUSALS as error:
            refusals.append(error)
        else:
            _check_written(chat.place, tokenizer, messages, options, text)
            return text
    raise UsageError(f"{chat.place}: the model's chat template refuses these messages ({refusals[0]})")


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the template ends the assistant's last turn, if it has one."""
    chat = Chat("", [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}])
    try:
        after = rendered(chat, tokenizer).rpartition("Answer")[2]
    except UsageError:
        return None
    ids = tokenizer.encode(after.rstrip(), add_special_tokens=False)
    return int(ids[-1]) if ids and ids[-1] in tokenizer.get_added_vocab().values() else None
