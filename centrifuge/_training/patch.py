"""`patch` and `last_step`."""

from typing import Any

from torch import nn

from centrifuge._hf.wrapper import TRAINING, Model, patch_of
from centrifuge._runtime.imports import import_after
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.survey import LayerClasses
from centrifuge._training.model.new_patch import new_patch
from centrifuge._training.options import DROP
from centrifuge._training.settings import DropSchedule, Select, Settings
from centrifuge._training.step import StepView
from centrifuge._training.trainers.joining import join_trainer


def patch(
    model: Model,
    drop: float | DropSchedule = DROP,
    select: Select | None = None,
    reference: nn.Module | None = None,
    *,
    layers: LayerClasses | None = None,
    fused_head: bool | None = None,
    compact: bool | None = None,
    whole_step: bool = True,
    check_recomputation: bool = False,
    sequence_parallel: Any = None,
    backend: str = "auto",
) -> Model:
    """Makes the model train on the rows that matter, each computed once. Works in place, and returns the model.

    By default the loss and the gradient are the stock model's. With `drop` above 0 the gradient is approximate.
    Patching again changes the settings.

    Args:
        model: a transformers language model, classifier or decoder, also in a wrapper; with `layers`, any PyTorch one.
        drop: the share of real tokens that the backward skips, at least 0 and below 1.
        select: how labelled tokens are chosen. "sample", the default, favours those with a high loss, and "random"
            is uniform; both weigh a kept loss by 1/probability. "loss", "excess_loss" and "entropy"
            keep the highest. A callable gets the [batch, seq] token losses and returns scores, of
            which the highest are kept, or a bool mask. All but a mask need `drop`.
        reference: the model whose loss "excess_loss" subtracts, unless batches carry `reference_loss`.
        layers: the class, or a tuple of classes, of the model's decoder layers.
        fused_head: whether a pass with labels leaves the logits to be computed when asked for.
            None does so wherever the head allows it, and True raises where it does not.
        compact: whether to skip the rows that change nothing. None computes copies once, and skips padding where
            labels show that nothing reads it. True skips all padding without a label, and acts in eval mode and
            under `no_grad` too. There a pass that returns a cache skips no padding. False computes every row.
        whole_step: whether a `Trainer`'s micro-batches share their prefixes, within each optimizer step.
        check_recomputation: whether to compare each checkpointed layer's output with its recomputation, and to raise
            before the optimizer's step where they differ, as they do on faulty hardware.
        sequence_parallel: a process group, or a one-dimensional device mesh. Its ranks are given the same
            micro-batches, and each computes an equal slice of the distinct rows. All return the stock loss, and the
            mean of their gradients is the stock gradient.
        backend: "auto", "cpu", "triton" or "reference".
    """
    settings = Settings.of(
        drop,
        select,
        reference,
        backend=backend,
        fused_head=fused_head,
        compact=compact,
        whole_step=whole_step,
        check_recomputation=check_recomputation,
        sequence_parallel=sequence_parallel,
    )
    state = patch_of(model, TRAINING)
    classes = layers if isinstance(layers, tuple) else () if layers is None else (layers,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in classes):
        raise TypeError(f"layers must be the class of the model's decoder layers; got {type(layers).__name__}")
    if reference is not None and not set(reference.modules()).isdisjoint(model.modules()):
        raise ValueError("reference must be another model than the one that trains; load or copy it separately.")
    parallelism.check_parameters(model, settings.filters)
    if state is None:
        state = new_patch(model, settings, layers)
    elif layers not in (None, state.layer_classes):
        raise ValueError("This model is patched with other layers; call centrifuge.unpatch(model) first.")
    state.configure(settings)
    state.backbone.restore()
    state.join_trainer = join_trainer
    return model


def patch_again(model: nn.Module, stored: dict[str, Any]) -> None:
    """Patches a model that is being unpickled."""
    layers = stored.pop("layers")
    stored.pop("virtual_tokens", None)  # in pickles of version 3. PEFT now tells each pass
    if isinstance(drop := stored["drop"], dict):
        stored["drop"] = DropSchedule(*drop["shares"], steps=drop["steps"], done=drop["done"])
    state = new_patch(model, Settings(**stored), layers)
    state.configure(state.settings)
    state.join_trainer = join_trainer


def last_step(model: nn.Module) -> StepView:
    """The `keep`, `token_loss`, `weight` and `rows` of the model's latest training forward pass."""
    state = patch_of(model, TRAINING)
    if state is None:
        raise ValueError("This model is not patched; call centrifuge.patch(model) first.")
    if (step := state.latest.newest()) is None:
        raise RuntimeError(
            "This model has run no training step: call model.train(), then run it with gradients enabled."
        )
    return StepView(step)


import_after("peft", "centrifuge._training.model.peft")
import_after("transformers.trainer", "centrifuge._training.trainers.wrapping")
