"""The patch of a transformers model's backbone, whatever its head."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from centrifuge._hf.interface import engaged
from centrifuge._hf.wrapper import PREFILL
from centrifuge._runtime.private import calls_attention, modules_of
from centrifuge._training.hf.attention import OwnAttention, attention
from centrifuge._training.hf.documents import Documents, settle_documents
from centrifuge._training.hf.parts import Parts
from centrifuge._training.hf.state import Layers, Patch, find_layers, take_batch
from centrifuge._training.replay.guard import random_rewinder
from centrifuge._training.selection.choice import Batch
from centrifuge._training.selection.settings import DropSchedule, Settings

# From the model's pre-hook to its backbone, and whether the loss may take the place of the logits.
arriving: ContextVar[tuple[Batch, bool] | None] = ContextVar("centrifuge_batch", default=None)
_NOT_WITH_PACKING = "use_cache", "output_attentions"


def _decoder(model: PreTrainedModel, layers: Layers) -> nn.Module:
    """`get_decoder` goes by attribute names, and some models give it themselves or their head."""
    for module in (model.get_decoder(), *model.children()):
        if module is not model and any(find_layers(module, layers)):
            return module
    raise NotImplementedError(
        f"Centrifuge found no decoder layers in {type(model).__name__}; name their class with layers=."
    )


def _attends(layer: nn.Module) -> bool:
    return any(map(calls_attention, map(type, modules_of(layer))))


def warn_of_eval_mode(_: Tensor) -> None:
    warnings.warn("Centrifuge saves nothing in eval mode; call model.train() before training.", stacklevel=1)


class BackbonePatch(Patch):
    attends = True  # by our kernels
    why_not = "it mixes tokens by other means than transformers' AttentionInterface"
    has_run = False

    def __init__(self, model: PreTrainedModel, settings: Settings, layers: Layers | None) -> None:
        layers = layers or GradientCheckpointingLayer
        backbone = decoder = _decoder(model, layers)
        # With images, the model around the decoder sees the token ids, and may build the masks.
        has_own_config = getattr(decoder, "config", model.config) is not model.config
        if has_own_config and model.base_model is not model and decoder in modules_of(model.base_model)[1:]:
            backbone, self.inner = model.base_model, decoder
        self.attends = any(_attends(layer) for _, layer in find_layers(decoder, layers))
        super().__init__(model, backbone, settings, layers)
        # Hooks, as TRL and accelerate replace the model's `forward`.
        self.hooks.append(model.register_forward_pre_hook(self._before, with_kwargs=True))
        self.hooks.append(model.register_forward_hook(self._after, with_kwargs=True, prepend=True, always_call=True))

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _after(self, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        raise NotImplementedError

    @property
    def config(self) -> PreTrainedConfig:
        return getattr(self.decoder, "config", self.model.config)

    def mixes(self, layer: nn.Module) -> bool:
        return super().mixes(layer) or not (self.attends and _attends(layer))

    def around_layer(self) -> AbstractContextManager[Any]:
        return engaged(self.config, attention, OwnAttention) if self.attends else nullcontext()

    def for_head(self, hidden: Tensor) -> Tensor:
        return hidden

    def can_compact(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        wants = (getattr(self.config, x, False) if kwargs.get(x) is None else kwargs[x] for x in _NOT_WITH_PACKING)
        is_sparse = PREFILL in vars(self.model) and not self.module.training
        return not (any(wants) or is_sparse or any(isinstance(x, Cache) for x in (*args, *kwargs.values())))

    def _would_cache(self, kwargs: dict[str, Any]) -> bool:
        """Whether the stock model would make a KV cache for this pass."""
        wanted = getattr(self.config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]
        return bool(wanted) and not getattr(self.decoder, "gradient_checkpointing", False)

    def _training_keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
            raise NotImplementedError(
                "Centrifuge cannot train on top of a KV cache, as prefix tuning does. Pass the whole sequence; "
                "to generate, call model.eval() or use torch.no_grad()."
            )
        if kwargs.get("output_attentions", self.config.output_attentions):
            raise NotImplementedError("Centrifuge never forms attention weights; ask for them in eval mode.")
        if kwargs.get("encoder_hidden_states") is not None:
            raise NotImplementedError("Centrifuge does not support cross-attention; train this model unpatched.")
        if kwargs.get("use_cache"):
            warnings.warn("Centrifuge keeps no KV cache in training; pass use_cache=False.", stacklevel=1)
        if isinstance(kwargs.get("logits_to_keep"), int):  # or the last layers would get the last rows alone
            kwargs = kwargs | {"logits_to_keep": 0}
        return kwargs | {"use_cache": False}

    @torch.compiler.disable
    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        batch, defer = arriving.get() or (take_batch(kwargs), False)
        arriving.set(None)
        would_cache = self._would_cache(kwargs)
        kwargs, documents = settle_documents(self._training_keywords(args, kwargs), args, self.config, would_cache)
        self.latest.is_scoring = False
        rewind, done = random_rewinder(self.model.device, not self.has_run), getattr(self.settings.drop, "done", 0)
        try:
            return self._pass(batch, defer, args, kwargs, documents)
        except OwnAttention as reason:
            self.attends, self.why_not = False, str(reason)
        for wrapper in self.layers.values():
            wrapper.parts = Parts(wrapper.segment.name, True)
        rewind()
        if isinstance(self.settings.drop, DropSchedule):
            self.settings.drop.done = done
        return self._pass(batch, defer, args, kwargs, documents)

    def _pass(
        self, batch: Batch, defer: bool, args: tuple[Any, ...], kwargs: dict[str, Any], documents: Documents
    ) -> Any:
        if not self.attends and torch.is_grad_enabled():
            self.history.warn_once(
                f"Centrifuge shrinks the linear layers and MLPs of {type(self.model).__name__}, and no more: "
                f"{self.why_not}, and that stays on all rows."
            )
        with self.stepping(batch, (args, kwargs), self.config) as now, self.around_layer():
            now.compactor.documents = documents
            out = self.__wrapped__(*args, **kwargs)
        self.latest.defer_logits, self.has_run = defer, True
        hidden = self.for_head(now.compactor.finish(out[0]))
        if isinstance(out, tuple):
            return hidden, *out[1:]
        if hidden is not out[0]:
            out[next(iter(out))] = hidden
        return out
