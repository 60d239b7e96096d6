"""Whether a model's results depend on the order of its passes, or on which sequences are in one."""

from typing import Any

from torch import nn

from centrifuge._runtime.private import modules_of
from centrifuge._training import provenance
from centrifuge._training.layers.unit import first_with_running_statistics
from centrifuge._training.model.state import Patch
from centrifuge._training.packing.rotary import rotary_limits
from centrifuge._training.prefixes import tokens


def longest(batches: list[Any]) -> float:
    """The most positions that any of the micro-batches has; infinite if one cannot be read."""
    read = tokens.read_all(batches)
    if not all(read):
        return float("inf")
    return max((x.last_position() + 1 for each in read for x in each.values()), default=0)


def state_between_passes(patch: Patch, batches: list[Any]) -> str | None:
    """What the model is known to carry from one of these micro-batches to the next."""
    if any(limit.is_remembered and longest(batches) >= limit.length for limit in rotary_limits(patch.config)):
        return (
            "dynamic RoPE keeps the table of one micro-batch for the next. Keep sequences within "
            "max_position_embeddings"
        )
    for facts in patch.runner.prober.all_facts():
        if facts.keeper_of_records is not None:
            return f"{facts.keeper_of_records} keeps a record of its calls"
    if (module := first_with_running_statistics(modules_of(patch.model))) is not None:
        return f"a {type(module).__name__} keeps running statistics"
    return None


def unknown_code(patch: Patch, outer: nn.Module) -> str | None:
    """Code in the model, or in the wrappers from `outer` inwards, that may carry anything to the next pass."""
    modules = modules_of(outer)
    if (module := provenance.first_unknown(modules)) is not None:
        return (
            f"{type(module).__name__}.forward may depend on the order of the micro-batches. Sort your data by prefix, "
            "or use group_by_prefix"
        )
    if (module := provenance.first_with_unknown_hook(modules)) is not None:
        return (
            f"a hook on a {type(module).__name__} may depend on the order of the micro-batches. Remove it, or use "
            "group_by_prefix"
        )
    loss = getattr(patch.model, "loss_function", None)
    if not provenance.is_known(getattr(loss, "stock", loss)):
        return (
            "the model's loss_function may depend on the order of the micro-batches. Sort your data by prefix, or "
            "use group_by_prefix"
        )
    return None


def is_left_to_stock(patch: Patch) -> bool:
    """Whether the probe has found that only the stock model can run some passes."""
    return any(facts.refusal is not None for facts in patch.runner.prober.all_facts())


def dependence_on_the_batch(patch: Patch, batches: list[Any]) -> str | None:
    """Why a sequence may give other results beside other sequences."""
    if any(longest(batches) > limit.length for limit in rotary_limits(patch.config)):
        return "the rotary table depends on a micro-batch's longest sequence"
    return "a layer may depend on the whole micro-batch" if is_left_to_stock(patch) else None
