"""Spares a checkpointed prefix one of its three forwards.

A checkpoint runs a layer once for its output, and again in the backward. For the rows that are flushed, the cache can
hold that output. So the first run takes only the other rows, and the layer becomes one autograd node.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.swapping import swapped
from centrifuge._training.layers import checkpoints
from centrifuge._training.layers.attention import TreeMask
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.rows import Subset
from centrifuge._training.prefixes.attention import ReadingMask
from centrifuge._training.prefixes.gradients import TURN_OFF
from centrifuge._training.prefixes.plan import Node, Plan
from centrifuge._training.prefixes.split import OUTPUT, Split
from centrifuge._training.prefixes.stream import Stream
from centrifuge._training.strategies.context import Context
from centrifuge._training.strategies.packed_calls import PackedCall, side_outputs


def output_name(layer: int) -> Hashable:
    """Of the table with a layer's output."""
    return "output", layer


def turns_with_shortcut(plan: Plan) -> frozenset[int]:
    """The turns that flush the whole cache, if that is at least half of their rows.

    With fewer it would not pay, as PyTorch's checkpoint can leave out the end of its second run, and ours cannot.
    There are none if the cached outputs would take more memory than the checkpoints of the largest micro-batch.
    """
    largest = max(tokens.ids.size for tokens in plan.batches if tokens is not None)
    turns = set()
    held = set[Node]()
    for turn, (tokens, nodes) in enumerate(zip(plan.batches, plan.nodes, strict=True)):
        held.update(nodes)
        if not held:
            continue
        if tokens is None:
            return frozenset()
        unshared = int((tokens.documents >= 0).sum()) - sum(node.places[turn].size for node in nodes)
        flushed = sum(node.length for node in nodes if node.last == turn)
        held = {node for node in held if node.last > turn}
        if held and plan.capacity - 1 + flushed + unshared > largest:
            return frozenset()
        if not held and flushed >= unshared:
            turns.add(turn)
    return frozenset(turns)


def _is_plain_layer(context: Context, unit: Unit) -> bool:
    behaviour = context.facts.packable[unit].behaviour
    if not behaviour.is_repeatable or behaviour.writes_attributes or behaviour.uses_fp8:
        return False
    is_checkpointed = checkpoints.starts_in_forward(unit.module) and checkpoints.is_plain(unit.module)
    return is_checkpointed and not private.have_hooks(unit.modules[1:])


def is_possible(context: Context) -> bool:
    """Whether each layer has a plain checkpoint, and gives a row the same result beside any other rows."""
    is_compiled = context.compiler is not None or bool(context.survey.compiled)
    is_inside_another = private.saving_hook() is not None or not torch.is_grad_enabled()  # or is being offloaded
    if is_compiled or is_inside_another or context.step.filters or context.packer.rules.group or side_outputs():
        return False
    return all(_is_plain_layer(context, unit) for unit in context.facts.layers)


def _only_the_input_learns(packed: PackedCall) -> bool:
    """Whether the checkpoint will get the hidden states first, and no other argument needs a gradient."""
    args, _ = packed.call.arguments
    _, *others = tensors_in(packed.arguments.leaves)
    return bool(args) and isinstance(args[0], Tensor) and not any(x.requires_grad for x in others)


def _nodes(output: Tensor) -> set[Any]:
    found: set[Any] = {None}
    pending: list[Any] = [output.grad_fn]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return found - {None}


def _ends_in(nodes: set[Any], leaves: Sequence[Tensor]) -> bool:
    """Whether the graph leads to all of these, and to no others. The cache's own leaves are empty."""
    reached = (node.variable for node in nodes if hasattr(node, "variable"))
    return {id(x) for x in reached if x.numel()} == set(map(id, leaves))


def _trained(output: Tensor, layer: nn.Module) -> list[Tensor] | None:
    """The layer's trainable parameters. None unless `autograd.grad` for these is all of its backward."""
    trained: list[Tensor] = [p for p in layer.parameters() if p.requires_grad]
    nodes = _nodes(output)
    functions = filter(None, map(private.function_of, nodes))
    if not all(each.__module__.startswith("centrifuge.") for each in functions):  # another may start a backward
        return None
    if any(private.is_flattened(p) or private.parameter_hooks(p) for p in trained):
        return None
    return trained if _ends_in(nodes, trained) else None


class Known(NamedTuple):
    """A layer's output for all packed rows, and what it depends on beside the layer's input."""

    output: Tensor
    trained: list[Tensor]


class _Checkpoint(torch.autograd.Function):
    """A checkpoint with no first run."""

    @staticmethod
    def forward(ctx: Any, code: Callable[[Tensor], Tensor], known: Known, hidden: Tensor, *trained: Tensor) -> Tensor:
        kind = hidden.device.type
        ctx.autocast = {"dtype": torch.get_autocast_dtype(kind), "enabled": torch.is_autocast_enabled(kind)}
        ctx.code = code
        ctx.trained = trained
        ctx.save_for_backward(hidden)
        return known.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"A prefix that micro-batches share has no second derivative. {TURN_OFF}")
        hidden = ctx.saved_tensors[0].detach().requires_grad_(ctx.needs_input_grad[2])
        with torch.enable_grad(), torch.autocast(hidden.device.type, **ctx.autocast, cache_enabled=False):
            output = ctx.code(hidden)
        sources = (hidden, *ctx.trained) if hidden.requires_grad else ctx.trained
        if not _ends_in(_nodes(output), sources):
            raise RuntimeError(
                f"A layer uses other parameters in its checkpoint's second run than in its first. {TURN_OFF}"
            )
        gradients = torch.autograd.grad(output, sources, gradient)
        return None, None, *(gradients if hidden.requires_grad else (None, *gradients))


def run_known(known: Known, run: Callable[[PackedCall], Any], packed: PackedCall) -> Any:
    """Runs a layer's call, hooks and all, with our checkpoint in the place of its own."""

    def checkpoint(code: Code, hidden: Tensor, *others: Any) -> Tensor:
        return _Checkpoint.apply(lambda x: code(x, *others), known, hidden, *known.trained)

    with swapped(vars(packed.call.unit.module), private.CHECKPOINT, checkpoint):
        return run(packed)


class Shortcut:
    """For one pass, whose `rows` are all that it computes in its forward."""

    def __init__(self, context: Context, split: Split, rows: Subset) -> None:
        self._context = context
        self._split = split
        self._rows = rows
        self._stream: Stream | None = Stream(context, rows)

    def known(self, number: int, packed: PackedCall) -> Known | None:
        """None if this layer needs its own checkpoint after all. Then the later ones keep theirs too."""
        known = None
        if self._stream is not None and _only_the_input_learns(packed):
            known = self._compute(self._stream, number, packed)
        is_last = packed.call.unit is self._context.facts.layers[-1]
        name = OUTPUT if is_last else output_name(number)
        if known is None:
            self._stream = None
        else:
            known = known._replace(output=self._split.among_cached(name, self._rows, known.output[0])[None])
        if not is_last:  # the last layer's table is still needed, to check that the model has not changed
            self._split.cache.drop_values([name])
        return known

    def _compute(self, stream: Stream, number: int, packed: PackedCall) -> Known | None:
        """Runs the layer on the stream's rows. The graph that this builds is only read."""
        unit = packed.call.unit

        def make_mask(tree: TreeMask) -> TreeMask:
            return ReadingMask(tree, self._split, number, self._rows)

        with (
            stream.call(unit, number, packed.call.arguments, make_mask) as (code, args, kwargs),
            checkpoints.turned_off([unit.module], []),
            torch.enable_grad(),
        ):
            output = code(*args, **kwargs)
            trained = _trained(output, unit.module)
        stream.hidden = output.detach()
        return None if trained is None else Known(stream.hidden, trained)
