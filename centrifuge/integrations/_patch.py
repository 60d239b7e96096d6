"""`patch`, `unpatch` and `last_step` for transformers' causal language models."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from centrifuge.integrations._attention import Running, engaged, running, stock_name
from centrifuge.integrations._wrappers import HeadWrapper, Latest, LayerWrapper, LossWrapper, Wrapper
from centrifuge.training._replay import swapped
from centrifuge.training._select import Settings
from centrifuge.training._step import Step, StepView
from centrifuge.training._tape import refusals

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_centrifuge_patch"


def _language_model(model: object) -> PreTrainedModel:
    """The transformers model, inside any wrapper such as PEFT's, DDP or `torch.compile`."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"Expected a transformers causal language model; got {type(model).__name__}. "
        "For your own model code, use centrifuge.nn and centrifuge.ops."
    )


def _layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, GradientCheckpointingLayer):
            yield f"{prefix}{name}", child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _backbone(model: PreTrainedModel) -> nn.Module:
    """`get_decoder` goes by attribute names, and some models give it themselves or their head."""
    candidates = (model.get_decoder(), *model.children())
    return next((m for m in candidates if m is not model and next(_layers(m, ""), None)), model)


def _check_model(model: PreTrainedModel) -> None:
    name, backbone = type(model).__name__, _backbone(model)
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None or not model.can_generate():
        raise TypeError(f"{name} is not a causal language model; load one with AutoModelForCausalLM.")
    layer = next(_layers(backbone, ""), None)
    if backbone is model or layer is None:
        raise NotImplementedError(
            f"Centrifuge found no decoder layers (GradientCheckpointingLayer) to replay in {name}."
        )
    takes_kernels = model._supports_sdpa or model._supports_flash_attn or model._supports_attention_backend
    if not takes_kernels or not model._can_set_attn_implementation():
        raise NotImplementedError(
            f"Centrifuge cannot replay {layer[0]} ({type(layer[1]).__name__}) of {name}: it mixes tokens by other "
            "means than transformers' AttentionInterface. Train this model without centrifuge.patch."
        )


def _warn_of_eval_mode(_: Tensor) -> None:
    warnings.warn("Centrifuge drops nothing in eval mode; call model.train() before training.", stacklevel=1)


class _Patch(Wrapper):
    """The backbone's `forward`, which starts each step, and the owner of all other wrappers."""

    def __init__(self, model: PreTrainedModel, settings: Settings) -> None:
        super().__init__(_backbone(model))
        self.model, self.settings, self.latest = model, settings, Latest()
        self.virtual_tokens = 0
        self.wrappers: list[Wrapper] = []
        self.had_own_loss = "_loss_function" in vars(model)
        model.loss_function = LossWrapper(model)
        self.hook = model.register_forward_hook(self._check_loss)
        vars(model)[_ATTRIBUTE] = self
        self._attach()

    @property
    def config(self) -> PreTrainedConfig:
        return getattr(self.module, "config", self.model.config)

    def _attach(self) -> list[nn.Module]:
        """Runs each step, as PEFT and `resize_token_embeddings` replace modules after `patch`."""
        prefix = next(name for name, module in self.model.named_modules() if module is self.module)
        layers = {layer: name for name, layer in _layers(self.module, f"{prefix}.")}
        head = self.model.get_output_embeddings()
        for wrapper in self.wrappers:
            if wrapper.module not in layers and wrapper.module is not head:
                wrapper.remove()
        self.wrappers = [wrapper for wrapper in self.wrappers if wrapper.active]
        wrapped = {wrapper.module for wrapper in self.wrappers}
        self.wrappers += [LayerWrapper(layer, name) for layer, name in layers.items() if layer not in wrapped]
        if head not in wrapped:
            self.wrappers.append(HeadWrapper(head, self.latest))
        return list(layers)

    def _training_keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
            raise NotImplementedError(
                "Centrifuge cannot train on top of a KV cache. Pass the whole sequence; "
                "to generate, call model.eval() or use torch.no_grad()."
            )
        if kwargs.get("output_attentions", self.config.output_attentions):
            raise NotImplementedError("Centrifuge never forms attention weights; ask for them in eval mode.")
        if kwargs.get("use_cache"):
            warnings.warn("Centrifuge keeps no KV cache in training; pass use_cache=False.", stacklevel=1)
        mask = kwargs.get("attention_mask")
        if "flash" in stock_name(self.config) and isinstance(mask, Tensor) and mask.dim() == 2 and mask.all():
            kwargs = kwargs | {"attention_mask": None}  # flash-attn then reads documents from position_ids
        return kwargs | {"use_cache": False}

    @torch.compiler.disable
    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        kwargs, config = self._training_keywords(args, kwargs), self.config
        recomputed = {layer for layer in self._attach() if layer.gradient_checkpointing and layer.training}
        step = Step(self.settings, self.virtual_tokens)
        with ExitStack() as stack:
            stack.callback(running.reset, running.set(Running(step, config, set(kwargs), recomputed)))
            stack.enter_context(engaged(config))
            stack.enter_context(refusals(type(self.model).__name__))
            for layer in recomputed:  # the replay does the recomputing, on the kept rows
                stack.enter_context(swapped(vars(layer), "gradient_checkpointing", False))
            out = self.__wrapped__(*args, **kwargs)
        self.latest.step = step
        return out

    def _check_loss(self, model: nn.Module, args: Any, output: Any) -> None:
        """Catches the two ways in which a patched model would silently train on every token."""
        loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
        if not (isinstance(loss, Tensor) and loss.requires_grad and loss.dim() == 0):
            return
        if not self.applies():
            loss.register_hook(_warn_of_eval_mode)
        elif self.latest.step is None or self.latest.step.token_loss is None:
            raise NotImplementedError(
                f"{type(model).__name__} computed its loss without the loss_function that centrifuge.patch set, so no "
                "tokens were selected. Leave out labels and compute a masked loss from the logits; or, if its forward "
                "was replaced to fuse the loss, turn that off."
            )

    def remove(self) -> None:
        super().remove()
        copies = [w for m in self.model.modules() if isinstance(w := vars(m).get("forward"), Wrapper)]
        for wrapper in {*self.wrappers, *copies}:
            wrapper.remove()
        self.hook.remove()
        if isinstance(loss := self.model.loss_function, LossWrapper):
            self.model.loss_function = loss.stock
            if not self.had_own_loss:
                del self.model._loss_function
        del vars(self.model)[_ATTRIBUTE]


def patch(
    model: Model,
    drop: float = 0.5,
    select: str | Callable[[Tensor], Tensor] = "sample",
    reference: nn.Module | None = None,
    *,
    backend: str = "auto",
) -> Model:
    """Makes the model's backward pass skip a share of its tokens. Works in place, and returns the model.

    The forward pass and the loss's value stay as they are; the gradient becomes approximate.
    Patching again changes the settings.

    Args:
        model: a transformers causal language model, bare or wrapped.
        drop: the share of real tokens to skip, at least 0 and below 1. 0 gives the exact gradient.
        select: how labelled tokens are chosen. "sample" favours those with a high loss, and "random"
            is uniform; both weigh a kept loss by 1/probability. A callable gets the [batch, seq]
            token losses and returns scores, of which the highest are kept, or a bool mask.
        reference: must be None, as no built-in rule reads a reference model.
        backend: "auto", "cpu", "triton" or "reference".
    """
    settings = Settings(drop, select, backend)
    if reference is not None:
        raise ValueError("No built-in select rule reads a reference model; use yours inside a callable select.")
    inner = _language_model(model)
    _check_model(inner)
    state = vars(inner).get(_ATTRIBUTE) or _Patch(inner, settings)
    state.settings = settings
    state.virtual_tokens = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model. Does nothing to a model that is not patched."""
    if state := vars(_language_model(model)).get(_ATTRIBUTE):
        state.remove()
    return model


def last_step(model: nn.Module) -> StepView:
    """The `keep`, `token_loss` and `weight` of the model's latest training forward pass."""
    state = vars(_language_model(model)).get(_ATTRIBUTE)
    if state is None:
        raise ValueError("This model is not patched; call centrifuge.patch(model) first.")
    if state.latest.step is None:
        raise RuntimeError(
            "This model has run no training step: call model.train(), then run it with gradients enabled."
        )
    return StepView(state.latest.step)
