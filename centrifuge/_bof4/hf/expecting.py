"""Gives a model the layers and shapes of a BOF4 checkpoint, for a loader that then fills them as it does any."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from centrifuge._bof4 import storage, stored
from centrifuge._bof4.hf import offloading, replacing
from centrifuge._bof4.hf.checkpoint import Checkpoint
from centrifuge._bof4.hf.experts import stacks_of
from centrifuge._bof4.linear import BOF4Linear
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Packed
from centrifuge._runtime.private import parameters_of


def stand_in(model: nn.Module, name: str, own: str, recipe: Recipe, packed: Packed) -> None:
    """Puts an empty layer with the shapes of `packed` in place. It has no header, which would pass for a weight."""
    (parent, _, child), layer = name.rpartition("."), model.get_submodule(name)
    if not isinstance(layer, replacing.QUANTIZED):
        layer = replacing.placeholder(layer, recipe)
        model.get_submodule(parent).register_module(child, layer)
    vars(layer).update({"_stores_header": False} if own == "weight" else {})
    parameters_of(layer).pop(own, None)
    stored.hold(layer, replacing.prefix_of(own), Packed(*(x.to("meta") for x in packed.tensors())), True)


def finish(layer: Any) -> None:
    """Completes a layer that a loader has filled: marks its parameters, and adds its headers."""
    stored.mark(layer)
    offloading.keep_dtypes(layer)
    if isinstance(layer, BOF4Linear):
        layer._stores_header = True
    for own in (own for own in stacks_of(layer) if own not in parameters_of(layer)):
        header = layer.add_header(own)
        if where := offloading.store_of(layer):
            offloading.put(layer, where, own, header, own)


def expect_stored(model: Any, files: Sequence[str] | None, recipe: Recipe) -> set[str]:
    """Checks all of the files' 4-bit weights first. Returns the names that their headers may have there."""
    base, kept = f"{getattr(model, 'base_model_prefix', '')}.", replacing.always_kept(model)
    headers, absent, found = set[str](), [], []
    with Checkpoint(files) as checkpoint:
        for name, module in model.named_modules():
            if not (
                isinstance(module, replacing.QUANTIZED) or replacing.is_plain(module) or replacing.is_fused(module)
            ):
                continue
            names, owns = (name, base + name, name.removeprefix(base)), replacing.weights_of(module)
            there = [x for x in names if any(checkpoint.holds(f"{x}.{replacing.prefix_of(own)}") for own in owns)]
            for own in owns if there else ():
                prefix = f"{there[0]}.{replacing.prefix_of(own)}"
                has_bias = getattr(module, f"{replacing.prefix_of(own)}bias", None) is not None
                packed = checkpoint.read(prefix, replacing.shape_of(module, own), f"{prefix}bias" if has_bias else None)
                found.append((name, own, Packed(*(x.to("meta") for x in packed.tensors()))))
                headers |= {f"{x}.{own}" for x in names}
            is_stored = there or any(f"{x}.{owns[0]}" in checkpoint.files for x in names)
            if module not in kept and not is_stored and re.search(r"\.\d+\.", name):  # or it may be a new head
                absent.append(f"{name}.{owns[0]}")
    if headers and absent:
        raise storage.damaged(absent[0], "is missing")
    if not headers:
        raise ValueError(
            f"The checkpoint has no BOF4 weight for any layer of {type(model).__name__}. Load it with the class that "
            "saved it. If its weights are dense, take quantization_config out of config.json."
        )
    for name, own, packed in found:
        stand_in(model, name, own, recipe, packed)
    return headers
