"""Status 400 for requests that transformers' server would crash on or answer only in part, and the end of a stream."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StrictStr, ValidationError

# Fields that the server reads nowhere, with the values that ask for nothing. Labels such as `user` change no reply.
_IGNORED: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "presence_penalty": [0, 0.0],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "text": [{"format": {"type": "text"}}],
    "tool_choice": ["auto"],
    "modalities": [["text"]],
    "truncation": ["disabled"],
    "include": [[]],
    "service_tier": ["auto", "default"],
    **{name: [False] for name in ("logprobs", "echo", "store", "background")},
    **{name: [] for name in ("audio", "function_call", "functions", "prediction", "web_search_options", "verbosity")},
    **{name: [] for name in ("reasoning", "reasoning_effort", "moderation", "max_tool_calls", "context_management")},
    **{name: [] for name in ("previous_response_id", "conversation")},
}
_Text = Annotated[StrictStr, Field(min_length=1)]


class _Part(BaseModel):
    type: StrictStr
    text: StrictStr = ""


class _Message(BaseModel):
    role: _Text
    content: StrictStr | list[_Part] | None = None


class _Request(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: _Text | list[_Text] | None = None
    logit_bias: dict[int, float] | None = None
    tools: list[dict[str, Any]] | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    generation_config: StrictStr | None = None


class Chat(_Request):
    messages: list[_Message] = Field(min_length=1)


class Completion(_Request):
    prompt: _Text | list[Any]  # the server itself explains a list


class Response(_Request):
    input: _Text | Annotated[list[dict[str, Any]], Field(min_length=1)]


_ALSO_IGNORED: dict[type, dict[str, list[Any]]] = {
    Chat: {"parallel_tool_calls": [True]},
    Completion: {"logit_bias": [{}]},
    Response: {"prompt": []},
}


def check(kind: type[_Request], body: dict[str, Any]) -> None:
    try:
        kind.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"Bad request at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    harmless = {"tool_choice", "parallel_tool_calls"} if not body.get("tools") else set()
    for name, neutral in (_IGNORED | _ALSO_IGNORED[kind]).items():
        value = body.get(name)
        if name in harmless and value in ("none", False):
            continue
        if value is not None and not any(type(value) is type(x) and value == x for x in neutral):
            raise ValueError(f"This server cannot honour {name}={value!r:.60}; leave it out, or serve with vLLM.")


async def _ended(events: Any) -> AsyncIterator[Any]:
    try:
        async for event in events:
            yield event
    finally:
        await events.aclose()  # which stops the request of a dropped connection
    yield "data: [DONE]\n\n"


class Checked:
    """Stands in for the handler of a route."""

    def __init__(self, handler: Any, kind: type[_Request]) -> None:
        self.handler, self.kind = handler, kind

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        check(self.kind, body)
        reply = await self.handler.handle_request(body, request_id)
        if isinstance(reply, StreamingResponse) and self.kind is not Response:  # whose last event is its own
            reply.body_iterator = _ended(reply.body_iterator)
        return reply
