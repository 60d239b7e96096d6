"""Stands between a route and transformers' handler for it, and between that handler and the model's engine."""

import copy
import json
from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from transformers.cli.serving.utils import BaseHandler, Modality, build_response_parser, prompt_length

from centrifuge.cli._serve import checks, sampling
from centrifuge.cli._serve.stopping import Stopper, cut

_OURS = "stop", "frequency_penalty", "presence_penalty", "logit_bias"
_SEEN = "image_url", "input_image", "video_url"


class _Engine:
    """The engine for one request. The handler reads the reason for a reply's end from the settings that it passes."""

    def __init__(self, engine: Any, request: checks.Request, tools: Any, context: int | None) -> None:
        self.engine, self.request, self.tools, self.context = engine, request, tools, context

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def _settings(self, inputs: dict[str, Any], stock: dict[str, Any]) -> dict[str, Any]:
        prompt, vocabulary = prompt_length(inputs), self.engine.model_config.get_text_config().vocab_size
        if self.context:
            stock["max_new_tokens"] = min(stock["max_new_tokens"] or self.context, self.context - prompt)
        return sampling.settings(self.request, stock, prompt, vocabulary, self.engine.use_cb)

    def _start(self, inputs: dict[str, Any], stock: dict[str, Any], parser: Any) -> tuple[Any, Any, Stopper]:
        queue, streamer = self.engine.generate_streaming(inputs, self._settings(inputs, stock), parser)
        return queue, streamer, Stopper(queue, streamer, self.request.stops, lambda: stock.update(max_new_tokens=None))

    def generate_streaming(self, inputs: dict[str, Any], stock: dict[str, Any], response_parser: Any = None) -> Any:
        return self._start(inputs, stock, response_parser)[:2]

    async def generate_non_streaming(self, inputs: dict[str, Any], stock: dict[str, Any]) -> Any:
        if not self.request.stops:
            return await self.engine.generate_non_streaming(inputs, self._settings(inputs, stock))
        parser, text = None, ""
        if not isinstance(self.request, checks.Completion):
            parser = build_response_parser(self.processor, self.model_config, inputs["input_ids"], tools=self.tools)
        queue, streamer, stopper = self._start(inputs, stock, parser)
        try:
            while (item := await queue.get()) is not None:
                if hasattr(item, "msg"):
                    raise HTTPException(500, item.msg)
                text += item if type(item) is str else ""
        finally:
            streamer.cancel()
        return text, prompt_length(inputs), stopper.ids


def _check_model(request: checks.Request, engine: Any) -> None:
    """transformers leaves out what the model does not take, and a chat template what it does not know."""
    for kind in {part.type for part in request.parts} - {*checks.TEXT_PARTS}:
        if engine.modality not in (Modality.MULTIMODAL, *[Modality.VLM] * (kind in _SEEN)):
            raise checks.refusal(f"a part of the type {kind}", "its model takes none")
    for name in request.template_variables:
        if name not in str(engine.processor.chat_template):
            raise checks.refusal(name, "its model's chat template has no place for them")


def _whole_messages(messages: list[dict[str, Any]], modality: Modality) -> list[dict[str, Any]]:
    """transformers drops a message's name and reasoning, and the content beside its tool calls."""
    parse = BaseHandler.get_processor_inputs_from_messages
    contents = parse([message | {"tool_calls": None} for message in messages], modality)
    return [
        {name: x for name, x in given.items() if name in ("name", "reasoning_content") and x} | parsed | content
        for given, parsed, content in zip(messages, parse(messages, modality), contents, strict=True)
    ]


async def _ended(events: Any) -> AsyncIterator[Any]:
    try:
        async for event in events:
            yield event
    finally:
        await events.aclose()  # which stops the request of a dropped connection
    yield "data: [DONE]\n\n"


class Route:
    def __init__(self, handler: Any, kind: type[checks.Request]) -> None:
        self.handler, self.kind = handler, kind

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        request, handler = checks.checked(self.kind, body), copy.copy(self.handler)
        engine = handler.model_manager.get_engine(request.model)
        _check_model(request, engine)
        ours = _Engine(engine, request, body.get("tools"), handler.generation_state.context_length(engine.model_config))
        handler.model_manager = SimpleNamespace(get_engine=lambda _: ours)
        handler.get_processor_inputs_from_messages = _whole_messages
        body = {name: x for name, x in body.items() if name in self.kind.model_fields and name not in _OURS}
        reply = await handler.handle_request(body, request_id)
        if isinstance(reply, StreamingResponse) and self.kind is not checks.Response:  # whose last event is its own
            reply.body_iterator = _ended(reply.body_iterator)
        elif self.kind is checks.Chat and request.stops:  # where the handler has parsed the tokens anew
            message = (whole := json.loads(reply.body))["choices"][0]["message"]
            message["content"] = cut(message.get("content") or "", request.stops)
            return JSONResponse(whole)
        return reply
