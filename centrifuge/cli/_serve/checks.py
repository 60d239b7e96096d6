"""Which requests the server takes. A field has its effect, or is a label, or gets status 400."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Json,
    PositiveInt,
    StrictBool,
    StrictStr,
    ValidationError,
    model_validator,
)

# They say who asks, or how a provider may cache, and change no reply.
LABELS = "user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"
# Of the fields that the server cannot honour, the values that ask for nothing. So does null.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "top_logprobs": [0],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "text": [{"format": {"type": "text"}}],
    "tool_choice": ["auto"],
    "parallel_tool_calls": [True],
    "modalities": [["text"]],
    "truncation": ["disabled"],
    "include": [[]],
    "service_tier": ["auto", "default"],
    **{name: [False] for name in ("logprobs", "echo", "store", "background")},
}
_WITHOUT_TOOLS: dict[str, list[Any]] = {"tool_choice": ["auto", "none"], "parallel_tool_calls": [True, False]}

_Text = Annotated[StrictStr, Field(min_length=1)]
_Temperature = Annotated[float, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
TEXT_PARTS = "text", "input_text", "output_text"


def refusal(what: str, way: str = "leave it out, or serve with vLLM") -> ValueError:
    return ValueError(f"This server cannot honour {what}; {way}.")


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Address(BaseModel):
    url: _Text


class _Sound(BaseModel):
    data: _Text


class Part(_Open):
    type: StrictStr
    text: StrictStr | None = None
    image_url: _Text | _Address | None = None
    input_audio: _Text | _Sound | None = None
    video_url: _Address | None = None
    audio_url: _Address | None = None

    @model_validator(mode="after")
    def _is_filled(self) -> Self:
        name = "text" if self.type in TEXT_PARTS else "image_url" if self.type == "input_image" else self.type
        if name not in type(self).model_fields or getattr(self, name) is None:
            raise ValueError(f"this {self.type:.40} part holds no text, image, sound or video")
        return self


class _Function(BaseModel):
    name: _Text
    arguments: Json[dict[str, Any]] | dict[str, Any]


class _ToolCall(BaseModel):
    function: _Function


class _Message(BaseModel):
    role: _Text
    content: StrictStr | list[Part] | None = None
    tool_calls: list[_ToolCall] | None = None
    refusal: None = None
    audio: None = None
    function_call: None = None


class _Definition(BaseModel):
    name: _Text
    strict: Literal[False] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Definition


class _Generation(_Open):
    """transformers' own settings. These are all that continuous batching reads."""

    max_new_tokens: PositiveInt | None = None
    eos_token_id: int | list[int] | None = None
    do_sample: StrictBool | None = None
    temperature: _Temperature | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    top_p: _Share | None = None


class Request(_Open):
    model: StrictStr | None = None
    stream: StrictBool | None = None
    stream_options: dict[Literal["include_usage", "include_obfuscation"], StrictBool | None] | None = None
    temperature: _Temperature | None = None
    top_p: _Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    generation_config: Json[_Generation] | None = None
    # These we apply ourselves.
    stop: _Text | Annotated[list[_Text], Field(max_length=64)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def parts(self) -> list[Part]:
        return []

    @property
    def template_variables(self) -> list[str]:
        """What a chat template must read, so as to leave nothing out."""
        return []


class Chat(Request):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None

    @property
    def parts(self) -> list[Part]:
        return [part for message in self.messages if isinstance(message.content, list) for part in message.content]

    @property
    def template_variables(self) -> list[str]:
        return ["tools"] * bool(self.tools) + ["tool_calls"] * any(message.tool_calls for message in self.messages)


class Completion(Request):
    prompt: _Text | list[Any]  # the server itself explains a list
    max_tokens: PositiveInt | None = None


class Response(Request):
    input: _Text | Annotated[list[dict[str, Any]], Field(min_length=1)]
    instructions: StrictStr | None = None
    stop: None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_output_tokens: PositiveInt | None = None

    @property
    def parts(self) -> list[Part]:
        contents = [item.get("content") for item in self.input if isinstance(item, dict)]
        return [Part.model_validate(part) for content in contents if isinstance(content, list) for part in content]

    @property
    def template_variables(self) -> list[str]:
        return ["tools"] * bool(self.tools)


def checked(kind: type[Request], body: dict[str, Any]) -> Request:
    try:
        json.dumps(body, ensure_ascii=False).encode()
        request = kind.model_validate(body)
    except UnicodeEncodeError:
        raise ValueError("The request has half of a surrogate pair, which is no character.") from None
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda x: len(x["loc"]))
        place = ".".join(str(x) for x in deepest["loc"] if "[" not in str(x))  # without the names of types
        raise ValueError(f"Bad request at {place}: {deepest['msg']}.") from None
    neutral = _NEUTRAL | ({} if body.get("tools") else _WITHOUT_TOOLS)
    for name, value in (request.model_extra or {}).items():
        if not (
            value is None or name in LABELS or any(type(value) is type(x) and value == x for x in neutral.get(name, ()))
        ):
            raise refusal(f"{name:.60}={value!r:.60}")
    return request
