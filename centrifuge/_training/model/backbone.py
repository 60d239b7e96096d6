"""The patch of a transformers model's backbone, whatever its head."""

import functools
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from centrifuge._hf.interface import engaged
from centrifuge._hf.wrapper import PREFILL, Hook
from centrifuge._runtime.private import calls_attention, modules_of
from centrifuge._training.filtering.choice import Batch
from centrifuge._training.model import prefill
from centrifuge._training.model.attention import OwnAttention
from centrifuge._training.model.running import Running
from centrifuge._training.model.state import Layers, Patch, find_layers, take_batch
from centrifuge._training.model.units import Restart
from centrifuge._training.packing.arguments import Unsupported, tensors_in
from centrifuge._training.packing.documents import settle_documents
from centrifuge._training.packing.lazy import whole
from centrifuge._training.packing.packer import Request
from centrifuge._training.provenance import first_unknown, first_with_unknown_hook
from centrifuge._training.settings import Settings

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
    why_not = "it mixes tokens by other means than transformers' AttentionInterface"

    def __init__(self, model: PreTrainedModel, settings: Settings, layers: Layers | None) -> None:
        layers = layers or GradientCheckpointingLayer
        backbone = decoder = _decoder(model, layers)
        # With images, the model around the decoder sees the token ids, and may build the masks.
        has_own_config = getattr(decoder, "config", model.config) is not model.config
        if has_own_config and model.base_model is not model and decoder in modules_of(model.base_model)[1:]:
            backbone, self.inner = model.base_model, decoder
        self.attends = any(_attends(chain[-1]) for _, chain in find_layers(decoder, layers))
        super().__init__(model, backbone, settings, layers)
        # Hooks, as TRL and accelerate replace the model's `forward`.
        self.hooks.append(model.register_forward_pre_hook(Hook(self._before), with_kwargs=True))
        self.hooks.append(
            model.register_forward_hook(Hook(self._after), with_kwargs=True, prepend=True, always_call=True)
        )

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _after(self, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        raise NotImplementedError

    def with_own_hooks(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (args, kwargs), output = self._before(self.model, args, kwargs) or (args, kwargs), None
        try:
            output = forward(*args, **kwargs)
        finally:
            changed = self._after(self.model, args, kwargs, output)
        return output if changed is None else changed

    @property
    def config(self) -> PreTrainedConfig:
        return getattr(self.decoder, "config", self.model.config)

    def mixes(self, layer: nn.Module) -> bool:
        return super().mixes(layer) or not (self.attends and _attends(layer))

    def for_head(self, hidden: Tensor) -> Tensor:
        return hidden

    def _wants(self, kwargs: dict[str, Any], name: str) -> Any:
        return getattr(self.config, name, False) if kwargs.get(name) is None else kwargs[name]

    def can_compact(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A pass in eval mode, or with no gradient."""
        is_sparse = PREFILL in vars(self.model) and not self.backbone.module.training
        has_cache = any(isinstance(x, Cache) for x in (*args, *kwargs.values()))
        return not (is_sparse or has_cache or any(self._wants(kwargs, name) for name in _NOT_WITH_PACKING))

    def acts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self.trains or (bool(self.settings.compact or self.latest.is_scoring) and self.can_compact(args, kwargs))

    @torch.compiler.disable
    def prefill(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_more = any(
            self._wants(kwargs, f"output_{name}") for name in ("hidden_states", "attentions", "router_logits")
        )
        keeps_state = PREFILL in vars(self.model) or (self.inner is not None and kwargs.get("position_ids") is None)
        if has_more or keeps_state or torch.is_grad_enabled():
            return None
        forward = self.backbone.__wrapped__
        kwargs = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs if args else kwargs
        return prefill.read_once(forward, kwargs, lambda: any(map(self.mixes, self.layers)), self._treats_rows_alone)

    def _treats_rows_alone(self) -> bool:
        """Generation starts before any probe, so only code that we know may be given fewer sequences."""
        in_layers = [module for layer in self.layers for module in modules_of(layer)]
        module = first_unknown(modules_of(self.backbone.module)) or first_with_unknown_hook(in_layers)
        if module is not None:
            self.history.note(
                f"Centrifuge lets generate read every copy of a prompt, as code in a {type(module).__name__} may "
                "depend on the other sequences."
            )
        return module is None

    def _has_frozen_encoder(self) -> bool:
        own = set() if self.inner is None else set(self.inner.parameters())
        return bool(own) and not any(p.requires_grad for p in self.backbone.module.parameters() if p not in own)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch) -> Request:
        if any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
            raise Unsupported(
                "Centrifuge cannot pack rows on top of a KV cache, as in prefix tuning. Pass the whole sequence; "
                "to generate, call model.eval() or use torch.no_grad()."
            )
        if self._wants(kwargs, "output_attentions"):
            raise Unsupported("Centrifuge never forms attention weights; ask for them in eval mode.")
        if kwargs.get("encoder_hidden_states") is not None:
            raise Unsupported("Centrifuge does not support cross-attention; train this model unpatched.")
        if kwargs.get("use_cache"):
            warnings.warn("Centrifuge keeps no KV cache in training; pass use_cache=False.", stacklevel=1)
        would_cache = self._wants(kwargs, "use_cache") and not getattr(self.decoder, "gradient_checkpointing", False)
        kwargs = kwargs | {"use_cache": False}
        if isinstance(kwargs.get("logits_to_keep"), int):  # or the last layers would get the last rows alone
            kwargs["logits_to_keep"] = 0
        kwargs, boundaries = settle_documents(kwargs, args, self.config, bool(would_cache))
        tokens = tensors_in((args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")))
        request = Request(args, kwargs, tuple(tokens[0].shape[:2]) if tokens else None, boundaries)
        request.is_observed = bool(self._wants(kwargs, "output_hidden_states"))
        request.reads_padding = bool(self._wants(kwargs, "output_router_logits")) and not batch.masks_side_losses
        request.has_frozen_encoder = self._has_frozen_encoder()
        return request

    @contextmanager
    def around(self, now: Running) -> Iterator[None]:
        if not self.attends and torch.is_grad_enabled():
            self.history.warn_once(
                f"Centrifuge shrinks the linear layers and MLPs of {type(self.model).__name__}, and no more: "
                f"{self.why_not}, and that stays on all rows."
            )
        try:
            with engaged(self.config, now.attention, OwnAttention) if self.attends else nullcontext():
                yield
        except OwnAttention as reason:
            assert self.attends
            self.attends, self.why_not = False, str(reason)
            for unit in self.layers.values():
                unit.forget(mixes=True)
            raise Restart from None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        """Runs the backbone. Its output stays packed only on its way to the model's own head."""
        from_model = arriving.get()
        batch, defer = from_model or (take_batch(kwargs), False)
        arriving.set(None)
        self.latest.is_scoring = False
        stock = functools.partial(self.backbone.__wrapped__, *args, **kwargs)
        out = self.stepping(batch, lambda: self._request(args, kwargs, batch), stock, compiler)
        self.latest.defer_logits, hidden = defer, self.for_head(out[0])
        hidden = hidden if from_model and compiler is None else whole(hidden)
        if isinstance(out, tuple):
            return hidden, *whole(out[1:])
        for i, (name, x) in enumerate(list(out.items())):
            out[name] = whole(x) if i else hidden
        return out
