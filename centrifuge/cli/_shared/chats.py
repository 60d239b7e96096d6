"""Chats in a data file, in the layout that transformers' chat templates take."""

import json
from dataclasses import dataclass, field
from typing import Any

from centrifuge.cli._shared.errors import UsageError

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_TEXT_PARTS = "text", "input_text", "output_text"
BESIDE = "tools", "functions", "chat_template_kwargs", "system"  # the fields of a record that may belong to its chat

Message = dict[str, Any]


def is_chat(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(x, dict) and ("role" in x or "from" in x) for x in value)


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each message the fields of all others."""
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_function(described: Any) -> Any:
    """A call or a tool, which ShareGPT and OpenAI's older layout give bare."""
    is_bare = isinstance(described, dict) and "function" not in described
    return {"type": "function", "function": described} if is_bare else described


def _is_sharegpt(message: Message) -> bool:
    return "from" in message and "role" not in message


def _from_sharegpt(place: str, turn: Message) -> Message:
    speaker, value = str(turn["from"]).lower(), turn.get("value")
    others = {name: x for name, x in turn.items() if name not in ("from", "value")}
    if speaker == "function_call":
        try:
            calls = json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            raise UsageError(f"{place}: a function_call must be JSON, with a name and arguments ({error})") from None
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "content": "", "tool_calls": list(map(_as_function, calls))}
    role = _SHAREGPT_ROLES.get(speaker, speaker)
    if role == "tool" and isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    return others | {"role": role} | ({} if value is None else {"content": value})


def _from_openai(message: Message) -> Message:
    """Its older layout has one function call, which a message from the function answers."""
    if "function_call" in message:
        message = dict(message)
        message["tool_calls"] = [_as_function(message.pop("function_call"))]
    return message | {"role": "tool"} if message.get("role") == "function" else message


def function_of(described: Any) -> Any:
    """The part of a call or a tool that has its name."""
    return described.get("function", described) if isinstance(described, dict) else None


def _check_named(place: str, what: str, described: object) -> None:
    functions = map(function_of, described) if isinstance(described, list) else [None]
    if not all(isinstance(x, dict) and isinstance(x.get("name"), str) for x in functions):
        raise UsageError(f"{place}: {what} must be a list of functions, each with a name")


@dataclass
class Chat:
    """Each content is a string or a list of text parts. `media` counts the other parts, which are left out."""

    place: str = field(repr=False)
    messages: list[Message] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # of the chat template
    media: int = 0
    fields: set[str] = field(default_factory=set)  # those of BESIDE that it was read from
    is_plain: bool = False  # its turns are plain texts too, for a model that has no chat template

    @classmethod
    def of(cls, place: str, messages: object, record: dict[str, Any]) -> "Chat":
        if not (isinstance(messages, list) and messages and all(isinstance(x, dict) for x in messages)):
            raise UsageError(f"{place}: expected a list of messages, each with a role and content")
        chat, given = cls(place), _without_nulls(messages)
        is_sharegpt = any(map(_is_sharegpt, given))
        chat.messages = [chat._message(x) for x in given]
        if is_sharegpt and "system" in record and chat.messages[0]["role"] != "system":
            chat.messages.insert(0, chat._message({"role": "system", "content": record["system"]}))
            chat.fields.add("system")
        chat._read_options(record, is_sharegpt)
        return chat

    def _read_options(self, record: dict[str, Any], is_sharegpt: bool) -> None:
        name = "functions" if "functions" in record and "tools" not in record else "tools"
        tools = record.get(name)
        try:
            tools = json.loads(tools) if isinstance(tools, str) else tools
            if isinstance(tools, list) and (is_sharegpt or name == "functions"):
                tools = list(map(_as_function, tools))
            self.options = _without_nulls({"tools": tools or None, **(record.get("chat_template_kwargs") or {})})
        except (ValueError, TypeError):
            raise UsageError(f"{self.place}: {name} must be a list, and chat_template_kwargs an object") from None
        if not isinstance(self.options.get("tools", []), list):
            raise UsageError(f"{self.place}: {name} must be a list")
        self.fields |= {name, "chat_template_kwargs"}

    def _message(self, given: Message) -> Message:
        message = _from_openai(_from_sharegpt(self.place, given) if _is_sharegpt(given) else given)
        _check_named(self.place, "tool_calls", message.get("tool_calls", []))
        content = message.get("content", "" if message.get("tool_calls") else None)
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            texts = [part.get("text") for part in content if part.get("type") in _TEXT_PARTS]
            self.media += len(content) - len(texts)
            content = [{"type": "text", "text": text} for text in texts]
        else:
            texts = [content]
        if not isinstance(message.get("role"), str) or not all(isinstance(text, str) for text in texts):
            raise UsageError(f"{self.place}: a message needs a role, and as content a string or a list of parts")
        return message | {"content": content}
