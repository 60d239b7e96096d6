"""transformers' own server, with a loader that applies our methods in the process where the model runs."""

import socket
from multiprocessing.pool import ThreadPool
from typing import Any

import typer
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from starlette.exceptions import HTTPException
from transformers import AutoProcessor
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import canonical_model_id, decision_model_class, parse_model_id

import centrifuge
from centrifuge._bof4.hf.base import Base
from centrifuge._runtime import private
from centrifuge.cli._serve import batching, checks, routes
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.loading import Source
from centrifuge.cli._shared.methods import Methods


def parse(arguments: list[str]) -> dict[str, Any]:
    """The arguments of `Serve`, from those of `transformers serve`."""
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    try:
        return dict(typer.main.get_command(app).make_context("serve", arguments).params)
    except typer.TyperException as error:
        raise UsageError(f"{error.format_message()} (`transformers serve --help` lists the server's options)") from None


async def _refusal(_: Any, error: Exception) -> JSONResponse:
    """transformers gives the cause as `detail` alone, and the `openai` client then shows only "Error code: 400"."""
    refusal = error if isinstance(error, HTTPException) else HTTPException(400, str(error))
    body = {"detail": refusal.detail, "error": {"message": str(refusal.detail), "type": "invalid_request_error"}}
    return JSONResponse(body, refusal.status_code, refusal.headers)


def _app(models: Any, chat_handler: Any, completion_handler: Any, response_handler: Any, **others: Any) -> Any:
    kinds = (chat_handler, checks.Chat), (completion_handler, checks.Completion), (response_handler, checks.Response)
    handlers: Any = [routes.Route(*pair) for pair in kinds]
    app = build_server(models, *handlers, **others)
    for kind in (ValueError, HTTPException, TemplateError):
        app.add_exception_handler(kind, _refusal)
    return app


class Loader(ModelLoader):
    """Loads and patches the model.

    It is pickled for the model's process, which so imports Centrifuge and can read BOF4 checkpoints.
    """

    def __init__(self, stock: ModelLoader, methods: Methods, base: str | None) -> None:
        self.__dict__.update(vars(stock))
        self.methods, self.base = methods, base

    def get_quantization_config(self) -> Any:
        return centrifuge.BOF4Config() if self.methods.bof4 else super().get_quantization_config()

    def _source(self, model_id: str) -> Source | None:
        """The model's source, or None for what only transformers' server can load."""
        name, revision, gguf = parse_model_id(model_id)
        if gguf or self.quantization or decision_model_class(model_id):
            if self.base or (self.quantization and not gguf and Base.of(name, revision)):
                raise UsageError(
                    f"with --quantization or GGUF, {name} would not be put on its own base; leave that out"
                )
            return None
        return Source(name, self.base, revision=revision, trust_remote_code=self.trust_remote_code)

    def load_config(self, model_id: str) -> Any:
        source = self._source(model_id)
        return super().load_config(source.base if source and source.adapter else model_id)

    def load_processor(self, model_id: str) -> Any:
        source = self._source(model_id)
        return source.processor(AutoProcessor) if source else super().load_processor(model_id)

    def _load(self, model_id: str, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if (source := self._source(model_id)) is None:
            return super().load_model_and_processor(model_id, *args, **kwargs)
        options = {"dtype": self.dtype, "device_map": self.device, "attn_implementation": self.attn_implementation}
        return source.model(False, self.get_quantization_config(), **options), self.load_processor(model_id)

    def load_model_and_processor(self, model_id: str, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Loads in a thread that ends, and its OpenMP workers with it.

        While two threads have workers, libgomp puts them to sleep after every op, which slows decoding on a CPU.
        """
        with ThreadPool(1) as pool:
            model, processor = pool.apply(self._load, (model_id, *args), kwargs)
            return batching.allow_sampling(pool.apply(self.methods.patch, (model,))), processor


class Server(Serve):
    """Runs until it is stopped, as `Serve` does."""

    loader: Any

    def __init__(self, methods: Methods, listener: socket.socket, settings: dict[str, Any], base: str | None) -> None:
        self.methods, self.listener, self.base = methods, listener, base
        super().__init__(**settings)

    def run(self) -> None:
        self.loader = Loader(self.loader, self.methods, self.base)
        self.methods.check(self.force_model, self.loader.load_config(canonical_model_id(self.force_model))[0])
        if self.methods.bof4 and (source := self.loader._source(canonical_model_id(self.force_model))):
            source.check_dense()
        with private.server_building(_app):
            super().run(self.listener)
