"""Runs a module on the packed rows: packs its arguments, calls it, and gives its results the batch's shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._training.layers.attention import TreeMask
from centrifuge._training.layers.parts import call_by_token
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.lazy import materialize
from centrifuge._training.packing.packer import PackedArguments
from centrifuge._training.packing.rows import Packing, Subset
from centrifuge._training.strategies.context import Call, Context


class PackedCall(NamedTuple):
    call: Call
    arguments: PackedArguments
    make_mask: Callable[[object, Spans], TreeMask]
    result_rows: Packing  # mostly those of its arguments
    side_counts: dict[str, int]  # how many side outputs there were before it


def side_outputs() -> dict[str, list[Any]]:
    """What the layers so far have returned on the side, such as router logits."""
    collected = private.output_collector().get()
    return {key: x for key, x in collected.items() if isinstance(x, list)} if collected else {}


def prepare(context: Context, call: Call, trusted: bool = False) -> PackedCall | None:
    """None if the probe has not passed such a call.

    Copies in the arguments are checked to be equal, unless they are `trusted`.
    """
    if context.forward_finished:
        rows = context.rows_used[call.unit]
        if rows is None:
            return None
        arguments = context.packer.pack_for(rows, call.arguments, trusted=True)
    else:
        packable = context.facts.packable.get(call.unit)
        if packable is None:
            return None
        if call.rows is None:
            arguments = context.packer.pack(call.arguments, trusted)
        else:
            arguments = context.packer.pack_for(call.rows, call.arguments, trusted)
        if arguments.signature != packable.signature:
            return None
    side_counts = {key: len(values) for key, values in side_outputs().items()}
    return PackedCall(call, arguments, context.tree_mask, arguments.packing, side_counts)


def prepare_part(context: Context, call: Call) -> PackedCall | None:
    """For a module inside a layer that runs on the batch."""
    may_be_flat = context.facts.packable[call.unit].takes_flat_rows
    by_token = call_by_token(call.forward, call.arguments, context.step.layout.shape, may_be_flat)
    if by_token is None:
        return None
    call = call._replace(forward=by_token.forward, arguments=by_token.arguments)
    return prepare(context, call, trusted=call.unit not in context.facts.unexpected_mixers)


def prepare_final_norm(context: Context, call: Call) -> PackedCall | None:
    """For a module after the layers, if it is given the last one's output."""
    by_token = call_by_token(call.forward, call.arguments, context.step.layout.shape, may_be_flat=False)
    if by_token is None or not (context.packer.leaves_out_rows and context.packer.knows(by_token.hidden)):
        return None
    return prepare(context, call)


def run(context: Context, packed: PackedCall) -> Any:
    code = packed.call.code
    if packed.call.unit in context.layers:
        code = context.compiled(code)
    return context.invoke(*context.binder.bind(code, packed.arguments, packed.make_mask))


def finish(context: Context, packed: PackedCall, result: Any) -> Any:
    """Also expands what the call has added to the model's side outputs."""
    unit = packed.call.unit
    packer = context.packer
    packer.has_packed = True
    context.rows_used[unit] = packed.arguments.packing
    is_in_graph = torch.is_grad_enabled() or not context.has_backward
    leaves_layer = unit in context.layers or unit in context.survey.structure.final_norms

    def unpacked(tree: Any, rows: Packing) -> Any:
        if isinstance(tree, Tensor):
            return packer.unpack(tree, rows, is_in_graph, leaves_layer)
        return pytree.tree_map_only(Tensor, lambda x: packer.unpack(x, rows, is_in_graph, leaves_layer), tree)

    rows = packed.result_rows
    side_rows = rows.unsliced.whole if isinstance(rows.unsliced, Subset) else rows  # a cache has added its own
    for key, count in packed.side_counts.items():
        values = side_outputs()[key]
        values[count:] = materialize(unpacked(values[count:], side_rows))
    return unpacked(result, rows)
