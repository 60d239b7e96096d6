"""The patch of a transformers model's backbone, whatever its head."""

import warnings
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from centrifuge._hf.wrapper import PREFILL, Hook
from centrifuge._runtime.private import modules_of
from centrifuge._training.layers.survey import LayerClasses, find_layers
from centrifuge._training.model.state import Patch, take_batch
from centrifuge._training.packing import masks
from centrifuge._training.packing.arguments import Unsupported
from centrifuge._training.packing.documents import settle_documents
from centrifuge._training.packing.lazy import materialize
from centrifuge._training.packing.request import Request, shape_of_tokens
from centrifuge._training.settings import Settings
from centrifuge._training.step import Batch


class Arriving(NamedTuple):
    """What the model's pre-hook hands to its backbone."""

    batch: Batch
    defers_logits: bool = False  # the loss may take the place of the logits


arriving: ContextVar[Arriving | None] = ContextVar("centrifuge_batch", default=None)
_NOT_WITH_PACKING = "use_cache", "output_attentions"


def _decoder(model: PreTrainedModel, layers: LayerClasses) -> nn.Module:
    """`get_decoder` goes by attribute names, and some models give it themselves or their head."""
    is_bare = model.base_model is model and not model.can_generate()
    for module in (model.get_decoder(), *([model] if is_bare else model.children())):
        if (is_bare or module is not model) and any(find_layers(module, layers)):
            return module
    raise NotImplementedError(
        f"Centrifuge found no decoder layers in {type(model).__name__}; name their class with layers=."
    )


def warn_of_eval_mode(_: Tensor) -> None:
    warnings.warn("Centrifuge saves nothing in eval mode; call model.train() before training.", stacklevel=1)


class BackbonePatch(Patch):
    def __init__(self, model: PreTrainedModel, settings: Settings, layers: LayerClasses | None) -> None:
        layers = layers or GradientCheckpointingLayer
        decoder = _decoder(model, layers)
        config = getattr(decoder, "config", model.config)
        # With images, the model around the decoder sees the token ids, and may build the masks.
        has_head = model.base_model is not model
        has_encoders = (has_head or not model.can_generate()) and decoder in modules_of(model.base_model)[1:]
        backbone = model.base_model if has_encoders and config is not model.config else decoder
        super().__init__(model, backbone, decoder, config, settings, layers)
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
        args, kwargs = self._before(self.model, args, kwargs) or (args, kwargs)
        output = None
        try:
            output = forward(*args, **kwargs)
        finally:
            changed = self._after(self.model, args, kwargs, output)
        return output if changed is None else changed

    @property
    def _has_encoders(self) -> bool:
        return self.decoder is not self.backbone.module

    def for_head(self, hidden: Tensor) -> Tensor:
        return hidden

    def _wants(self, kwargs: dict[str, Any], name: str) -> Any:
        return getattr(self.config, name, False) if kwargs.get(name) is None else kwargs[name]

    def can_compact(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A pass in eval mode, or with no gradient."""
        is_sparse = PREFILL in vars(self.model) and not self.backbone.module.training
        has_cache = any(isinstance(x, Cache) for x in (*args, *kwargs.values()))
        return not (is_sparse or has_cache or any(self._wants(kwargs, name) for name in _NOT_WITH_PACKING))

    @property
    def _shares_in_eval(self) -> bool:
        return bool(self.settings.compact or self.shares_without_gradient)

    def acts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self.trains or ((self._shares_in_eval or self.latest.is_scoring) and self.can_compact(args, kwargs))

    def _has_frozen_encoder(self) -> bool:
        if not self._has_encoders:
            return False
        of_decoder = set(self.decoder.parameters())
        return not any(p.requires_grad for p in self.backbone.module.parameters() if p not in of_decoder)

    def _unsupported(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Unsupported | None:
        if any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
            return Unsupported(
                "Centrifuge cannot skip tokens on top of a KV cache, as in prefix tuning. Pass the whole sequence; "
                "to generate, call model.eval() or use torch.no_grad()."
            )
        if self._wants(kwargs, "output_attentions"):
            return Unsupported("Centrifuge never forms attention weights; ask for them in eval mode.")
        if kwargs.get("encoder_hidden_states") is not None:
            return Unsupported("Centrifuge does not support cross-attention; train this model unpatched.")
        return None

    def _request(self, args: tuple[Any, ...], given: dict[str, Any], batch: Batch) -> Request:
        if unsupported := self._unsupported(args, given):
            return Request(args, given, given, unsupported=unsupported)
        if given.get("use_cache"):
            warnings.warn("Centrifuge keeps no KV cache in training; pass use_cache=False.", stacklevel=1)
        would_cache = self._wants(given, "use_cache") and not getattr(self.decoder, "gradient_checkpointing", False)
        kwargs = given | {"use_cache": False}
        if isinstance(kwargs.get("logits_to_keep"), int):  # or the last layers would get the last rows alone
            kwargs["logits_to_keep"] = 0
        kwargs, boundaries = settle_documents(kwargs, args, self.config, bool(would_cache))
        returns_router_logits = bool(self._wants(kwargs, "output_router_logits"))
        request = Request(
            args,
            kwargs,
            stock_kwargs=given,
            shape=shape_of_tokens(args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")),
            boundaries=boundaries,
            returns_hidden_states=bool(self._wants(kwargs, "output_hidden_states")),
            returns_unmasked_side_outputs=returns_router_logits and not batch.masks_side_losses,
            has_frozen_encoder=self._has_frozen_encoder(),
        )
        return _with_callers_mask(request)

    def _run_backbone(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch, compiler: Any) -> Any:
        return self.run_step(batch, self._request(args, kwargs, batch), compiler)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        """The output stays packed only on its way to the model's own head."""
        from_model = arriving.get()
        batch, defers_logits = from_model or Arriving(take_batch(kwargs))
        arriving.set(None)
        self.latest.is_scoring = False
        output = self._run_backbone(args, kwargs, batch, compiler)
        self.latest.defer_logits = defers_logits
        hidden = self.for_head(output[0])
        if from_model is None or compiler is not None:
            hidden = materialize(hidden)
        if isinstance(output, tuple):
            return hidden, *materialize(output[1:])
        for i, (name, x) in enumerate(list(output.items())):
            output[name] = materialize(x) if i else hidden
        return output


def _with_callers_mask(request: Request) -> Request:
    """Reads a mask that the caller has built. What it shows decides whether this batch can be packed."""
    mask = request.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 4 or request.shape is None:
        return request
    try:
        return replace(request, read_masks={id(mask): masks.read(mask, *request.shape)})
    except Unsupported as reason:
        return replace(request, unsupported=reason)
