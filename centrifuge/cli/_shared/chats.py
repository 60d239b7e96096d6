"""Chats in a data file, and their text in a model's chat template."""

import json
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from centrifuge.cli._shared.errors import UsageError

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_TEXT_PARTS = "text", "input_text", "output_text"
OPTIONS = "tools", "chat_template_kwargs"  # the fields of a record that TRL hands to the template

Message = dict[str, Any]


def is_chat(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(x, dict) and ("role" in x or "from" in x) for x in value)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each message the fields of all others."""
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _takes_parts(tokenizer: Any) -> bool:
    try:
        chats = [[{"role": "user", "content": x}] for x in ("a", [{"type": "text", "text": "a"}])]
        return len({tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats}) == 1
    except (TemplateError, TypeError):
        return False


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


@dataclass
class Chat:
    """Each content is a string or a list of text parts. `media` counts the other parts, which are left out."""

    place: str = field(repr=False)
    messages: list[Message] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    media: int = 0

    @classmethod
    def of(cls, place: str, messages: object, record: dict[str, Any]) -> "Chat":
        if not (isinstance(messages, list) and messages and all(isinstance(x, dict) for x in messages)):
            raise UsageError(f"{place}: expected a list of messages, each with a role and content")
        chat, (tools, options) = cls(place), (record.get(name) for name in OPTIONS)
        chat.messages = [chat._message(_without_nulls(x)) for x in messages]
        try:
            tools = json.loads(tools) if isinstance(tools, str) else tools
            chat.options = _without_nulls({"tools": tools or None, **(options or {})})
        except (ValueError, TypeError):
            raise UsageError(f"{place}: tools must be a list, and chat_template_kwargs an object") from None
        return chat

    def _message(self, message: Message) -> Message:
        if "from" in message and "role" not in message:
            message = {"role": _ROLES.get(str(message["from"]), message["from"]), "content": message.get("value")}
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

    def rendered(self, tokenizer: Any, messages: list[Message] | None = None, prompts: bool = False) -> str:
        """The text of its `messages`, by default all.

        If it `prompts`, the text ends where the assistant's turn begins.
        """
        messages = self.messages if messages is None else messages
        if not getattr(tokenizer, "chat_template", None):
            raise UsageError(f"{self.place}: the model has no chat template; use plain prompts, without --chat")
        calls = ["tool_calls"] * any(message.get("tool_calls") for message in messages)
        needed = *calls, *self.options.keys() & {"tools"}
        for name in (name for name in needed if name not in str(tokenizer.chat_template)):
            raise UsageError(f"{self.place}: the model's chat template would leave out its {name}; use another model")
        if any(isinstance(message["content"], list) for message in messages) and not _takes_parts(tokenizer):
            messages = [message | {"content": text_of(message)} for message in messages]
        try:
            options = self.options | {"tokenize": False, "add_generation_prompt": prompts}
            return str(tokenizer.apply_chat_template(messages, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"{self.place}: the model's chat template refuses these messages ({error})") from None
