"""`patch`, `patch_prefill`, `unpatch` and `last_step`."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from centrifuge.integrations import _prefill, _stacks
from centrifuge.integrations._causal_lm import CausalLMPatch
from centrifuge.integrations._engage import takes_our_attention
from centrifuge.integrations._plain import PlainPatch
from centrifuge.integrations._state import ATTRIBUTE, Layers, Patch
from centrifuge.ops import _backends
from centrifuge.ops._quoka_plan import make_rule
from centrifuge.training._settings import DropSchedule, Select, Settings
from centrifuge.training._step import StepView

Model = TypeVar("Model", bound=nn.Module)


def _state_of(model: object, attribute: str = ATTRIBUTE) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model; got {type(model).__name__}. For a trainer, pass trainer.model.")
    return next((vars(module)[attribute] for module in model.modules() if attribute in vars(module)), None)


def _new_state(model: nn.Module, settings: Settings, layers: Layers | None) -> Patch:
    """On the model itself, inside any wrapper such as PEFT's, DDP or `torch.compile`."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is not None and (layers is None or takes_our_attention(inner)):
        return CausalLMPatch(inner, settings, layers)
    if layers is None:
        raise TypeError(
            f"Expected a transformers causal language model; got {type(model).__name__}. For your own model, "
            "name its layers' class, as in patch(model, layers=Block), or use centrifuge.nn and centrifuge.ops."
        )
    while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
        model = next(model.children())
    return PlainPatch(inner or model, settings, layers)


def patch(
    model: Model,
    drop: float | DropSchedule = 0.5,
    select: Select = "sample",
    reference: nn.Module | None = None,
    *,
    layers: Layers | None = None,
    fused_head: bool | None = None,
    backend: str = "auto",
) -> Model:
    """Makes the model's backward pass skip a share of its tokens. Works in place, and returns the model.

    The forward pass and the loss's value stay as they are; the gradient becomes approximate.
    Patching again changes the settings.

    Args:
        model: a transformers causal language model, bare or wrapped; with `layers`, any PyTorch one.
        drop: the share of real tokens to skip, at least 0 and below 1. 0 gives the exact gradient.
        select: how labelled tokens are chosen. "sample" favours those with a high loss, and "random"
            is uniform; both weigh a kept loss by 1/probability. "loss", "excess_loss" and "entropy"
            keep the highest. A callable gets the [batch, seq] token losses and returns scores, of
            which the highest are kept, or a bool mask.
        reference: the model whose loss "excess_loss" subtracts, unless batches carry `reference_loss`.
        layers: the class, or a tuple of classes, of the model's decoder layers.
        fused_head: whether a pass with labels leaves the logits to be computed when asked for.
            None does so wherever the head allows it, and True raises where it does not.
        backend: "auto", "cpu", "triton" or "reference".
    """
    settings, state = Settings(drop, select, backend, reference, fused_head), _state_of(model)
    classes = layers if isinstance(layers, tuple) else () if layers is None else (layers,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in classes):
        raise TypeError(f"layers must be the class of the model's decoder layers; got {type(layers).__name__}")
    if reference is not None and not set(reference.modules()).isdisjoint(model.modules()):
        raise ValueError("reference must be another model than the one that trains; load or copy it separately.")
    _stacks.check_parameters(model)
    if state is None:
        state = _new_state(model, settings, layers)
    elif layers not in (None, state.layer_classes):
        raise ValueError("This model is patched with other layers; call centrifuge.unpatch(model) first.")
    state.configure(settings)
    state.virtual_tokens = _stacks.virtual_tokens(model)
    return model


def patch_prefill(
    model: Model,
    budget: int | float = 1024,
    chunk: int = 128,
    queries: int = 16,
    sinks: int | None = None,
    window: int | None = None,
    dense_tail: int | None = None,
    *,
    rule: str = "pooled",
    backend: str = "auto",
) -> Model:
    """Makes the model read long prompts with sparse attention, in eval mode. Works in place, and returns the model.

    This is lossy. Prompts within the budget, decoding and sliding-window layers stay exact, and the
    cache keeps every key. Patching again changes the settings.

    Args:
        model: a transformers causal language model, bare or wrapped.
        budget: the earlier keys that a chunk keeps: a count (int), or a share of the prompt (float).
        chunk: how many queries share one choice of keys.
        queries: how many probes stand for a chunk's queries, for each head.
        sinks: the first keys, always kept, within the budget. By default 4, or a quarter of a smaller budget.
        window: the keys just before the chunk, likewise. By default 128, or half of a smaller budget.
        dense_tail: the prompt's last queries, which see all keys. By default 128.
        rule: "pooled", or "paper" for the published rule, under which the last three default to 0.
        backend: "auto", "cpu", "triton" or "reference".
    """
    state = _state_of(model, _prefill.ATTRIBUTE)
    chosen = make_rule(budget, chunk, queries, sinks, window, dense_tail, rule)
    _backends.check_name(backend)
    if state is None:
        _prefill.PrefillPatch(model, chosen, backend)
    else:
        state.rule, state.backend = chosen, backend
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch` and `patch_prefill`, and returns the model. Does nothing to a model that is not patched."""
    for attribute in (ATTRIBUTE, _prefill.ATTRIBUTE):
        if state := _state_of(model, attribute):
            state.remove()
    return model


def last_step(model: nn.Module) -> StepView:
    """The `keep`, `token_loss` and `weight` of the model's latest training forward pass."""
    state = _state_of(model)
    if state is None:
        raise ValueError("This model is not patched; call centrifuge.patch(model) first.")
    if state.latest.step is None:
        raise RuntimeError(
            "This model has run no training step: call model.train(), then run it with gradients enabled."
        )
    return StepView(state.latest.step)
