"""Adapters are merged into dequantized weights. Rounding those to 4 bits again would undo most of a small adapter."""

from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from centrifuge._bof4.hf import base, offloading, replacing

_SET_ASIDE = "_bof4_base_layer"  # on the innermost wrapper: the 4-bit layer, and the wrappers that are merged


def _innermost(wrapper: Any) -> Any:
    return _innermost(wrapper.base_layer) if hasattr(wrapper.base_layer, "base_layer") else wrapper


def before_layer_merge(wrapper: Any) -> None:
    """A dense layer takes the place of the 4-bit one."""
    if not hasattr(wrapper, "base_layer"):
        return
    if isinstance(layer := (owner := _innermost(wrapper)).base_layer, replacing.QUANTIZED):
        if offloading.store_of(layer):
            raise NotImplementedError("An offloaded BOF4 layer cannot be merged in place; use merge_and_unload().")
        replacing.swap(owner, {layer: replacing.dense(layer)})
        vars(owner)[_SET_ASIDE] = layer, set()
    if _SET_ASIDE in vars(owner):
        vars(owner)[_SET_ASIDE][1].add(wrapper)


def after_layer_unmerge(wrapper: Any) -> None:
    """The 4-bit layer comes back, as it was."""
    if hasattr(wrapper, "base_layer") and _SET_ASIDE in vars(owner := _innermost(wrapper)):
        (layer, wrappers), dense = vars(owner)[_SET_ASIDE], owner.base_layer
        if not any(each.merged for each in wrappers):
            replacing.swap(owner, {dense: layer.to(dense.get_parameter(replacing.weights_of(dense)[0]))})
            del vars(owner)[_SET_ASIDE]


def _ends(model: Any) -> list[Any]:
    """The embedding and the head. Either may be None."""
    return [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]


def _plain_layer(end: Any) -> Any:
    """The layer that PEFT will merge into, or put in the place of the wrapper."""
    end = getattr(end, "token_adapter", end)
    return end.get_base_layer() if isinstance(end, BaseTunerLayer) else end


def _untie(model: Any) -> bool:
    """Returns whether the two were tied. An adapter on one of them must not be merged into both."""
    ends = _ends(model)
    first, last = (_plain_layer(x) for x in ends)
    originals = [getattr(x, "original_module", x) for x in (first, last)]  # of PEFT's modules_to_save
    if not (isinstance(originals[0], nn.Embedding) and isinstance(originals[1], nn.Linear)):
        return False
    if originals[0].weight is not originals[1].weight:
        return False
    if first is not ends[0] or last is not ends[1]:
        weight = originals[1].weight
        originals[1].weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    return True


def _tie_if_equal(model: Any) -> None:
    """The config must say what holds now, or loading would put the one in the place of the other."""
    first, last = _ends(model)
    is_tied = torch.equal(first.weight, last.weight)
    if is_tied:
        last.weight = first.weight
    for config in (model.config, model.config.get_text_config()):
        if hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = is_tied


def merged(model: Any, merge_and_unload: Any) -> Any:
    """The dense model that PEFT's method gives, from the model inside a `PeftModel`."""
    if base.is_bof4(model):
        model.dequantize(model.dtype)
    replacing.dequantize(model)
    was_tied = _untie(model)
    result = merge_and_unload()
    if was_tied:
        _tie_if_equal(model)
    return result


def merge_within(module: nn.Module) -> None:
    """`merge_and_unload` for one part of a model."""
    children: Any = list(module.named_children())
    for name, child in children:
        if hasattr(child, "unload_and_optionally_merge_module"):
            plain = child.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
            module.register_module(name, plain)
        elif isinstance(child, BaseTunerLayer):
            child.merge(safe_merge=True)
            module.register_module(name, child.get_base_layer())
        else:
            merge_within(child)
