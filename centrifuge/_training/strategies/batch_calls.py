"""Runs a layer's own code on `[batch, seq]`. Its attention still takes the packed rows, where it can."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from centrifuge._hf.masks import DeferredMask
from centrifuge._runtime.private import pytree
from centrifuge._training.layers.attention import BatchMask
from centrifuge._training.packing.arguments import Unsupported, cannot_slice, first_tensor, mapped, tensors_in
from centrifuge._training.packing.lazy import materialize
from centrifuge._training.packing.packer import PADDING_DIFFERS
from centrifuge._training.strategies.context import Call, Context


class BatchCall(NamedTuple):
    call: Call  # with plain tensors for arguments
    masks: list[DeferredMask]  # among those, which our attention can follow


def prepare(context: Context, call: Call) -> BatchCall:
    """For a layer that the probe has passed in parts. Its copies stay shared for as long as they are equal."""
    packer = context.packer
    arguments = materialize(call.arguments)
    masks = [x for x in packer.masks.among(pytree.tree_leaves(arguments)).values() if isinstance(x, DeferredMask)]
    if not context.forward_finished:
        packer.check_on_batch(first_tensor(arguments), context.batch_axis(call.unit), masks)
        context.rows_used[call.unit] = None
        copies_may_differ = call.unit in context.facts.unexpected_mixers
        context.attention_rows[call.unit] = packer.every_row if copies_may_differ else packer.packing
    return BatchCall(call._replace(arguments=arguments), masks)


def prepare_unforeseen(context: Context, call: Call) -> BatchCall:
    """For a layer that is called in a way that the probe has not seen. It gets every row, as do all later ones."""
    packer = context.packer
    cause = f"{call.unit.name} gets other arguments or masks than it was probed with"
    if packer.rules.group is not None:
        raise cannot_slice(context.survey.structure.name, cause)
    if not context.forward_finished:
        hides_padding = any(isinstance(x, DeferredMask) for x in pytree.tree_leaves(call.arguments))
        if packer.has_packed and context.step.layout.packing.skipped and not hides_padding:
            raise Unsupported(PADDING_DIFFERS)
        packer.stop_sharing(cause)
    return prepare(context, call)


def run(context: Context, batch: BatchCall) -> Any:
    call = batch.call
    rows = context.attention_rows[call.unit]
    ours = {id(x): BatchMask(context.tree_mask(x, context.packer.spans(x, rows)), rows) for x in batch.masks}
    args, kwargs = mapped(call.arguments, lambda x: ours.get(id(x), x))
    if not context.step.layout.packing.saves:
        return context.invoke(context.compiled(call.code), args, kwargs)
    # Compiled code would not call our units for its parts.
    with torch.compiler.set_stance("force_eager") if call.unit.is_compiled else nullcontext():
        return context.invoke(call.code, args, kwargs)


def finish(context: Context, batch: BatchCall, result: Any) -> Any:
    """A causal layer keeps copies equal. One that mixes tokens unexpectedly is checked."""
    packer = context.packer
    if packer.packing.saves and not context.forward_finished:
        output = tensors_in(result)[0]
        if batch.call.unit in context.facts.unexpected_mixers and packer.packing.copies:
            packer.check_on_batch(output, context.batch_axis(batch.call.unit))
        else:
            packer.trust(output)
    return result
