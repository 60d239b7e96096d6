"""Wraps a strategy, so that its pass takes some of its rows from a prefix cache.

Each layer first fills the cache with the rows that are new to it, and then runs as usual on the pass's own rows. After
the last layer, all packed rows are together again.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.private import pytree, version_of
from centrifuge._runtime.sharding import has_other_ranks, is_sharded
from centrifuge._training.choose import BETWEEN_LAYERS
from centrifuge._training.layers import checkpoints
from centrifuge._training.layers.unit import Code
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.arguments import Unsupported, fingerprint, first_tensor, mapped, tensors_in
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.packer import CopiesDiffer
from centrifuge._training.packing.request import Request
from centrifuge._training.prefixes import shortcut
from centrifuge._training.prefixes.attention import CachedMask, table_names
from centrifuge._training.prefixes.dropout import SeededDropout
from centrifuge._training.prefixes.filling import Comparing, Filling
from centrifuge._training.prefixes.gradients import TURN_OFF
from centrifuge._training.prefixes.inputs import OTHER_DOCUMENTS, InputCheck
from centrifuge._training.prefixes.outputs import Outputs
from centrifuge._training.prefixes.sharing import CacheTurn, Sharing
from centrifuge._training.prefixes.split import CannotShare, Split
from centrifuge._training.strategies.context import Call
from centrifuge._training.strategies.packed_calls import PackedCall
from centrifuge._training.strategies.strategy import Prepared, Strategy, Wrapping


def _mark(x: Tensor) -> Hashable:
    """Equal for a layer's output and the next one's input, unless the model has changed it."""
    if type(x) is LazyBatch:
        return id(x.rows), x.made is None or not version_of(x.made)
    return fingerprint(x)


def _refuse_reading(trains: bool) -> None:
    """A checkpoint may copy its input, to offload it. The cached rows are zeros there, and gradient on them raises."""
    if torch.is_grad_enabled() or not trains:
        raise CannotShare(BETWEEN_LAYERS)


class Cached(Wrapping):
    """The first layer's inputs decide whether the cache holds this batch's prefix. If not, this does nothing."""

    _inputs: InputCheck
    _outputs: Outputs

    def __init__(
        self, inner: Strategy, turn: CacheTurn, sharing: Sharing, device: torch.device, comparing: Comparing | None
    ) -> None:
        super().__init__(inner)
        self._turn = turn
        self._sharing = sharing
        self._comparing = comparing if turn.cache.trains else None
        self._random_state = RandomState.of(device)
        self._numbers = {unit: number for number, unit in enumerate(self.context.facts.layers)}
        self._split: Split | None = None
        self._filling: Filling | None = None
        self._shortcut: shortcut.Shortcut | None = None
        self._known: shortcut.Known | None = None  # of the layer that is about to run
        self._layers_run = 0
        self._last_output: Hashable = None
        self._has_side_outputs = False

    def forward(self, backbone: Code, request: Request) -> Any:
        try:
            output = self.inner.forward(backbone, request)
            if self._split is not None:
                self._end(self._split)
            return output
        except (CannotShare, CopiesDiffer) as cause:  # after the first layer, and unlike in the probe's pass
            self._sharing.obstacle = str(cause)
            raise RuntimeError(
                f"Centrifuge cannot go on sharing a prefix across micro-batches, as {cause}. {TURN_OFF}"
            ) from None

    def _end(self, split: Split) -> None:
        """Records the new cached nodes, after a pass that went through."""
        if self._layers_run < len(self._numbers):
            raise CannotShare("the model leaves out some of its layers")
        del self._inputs
        self._filling = self._shortcut = None
        self._turn.record(split.filling)
        self._turn = self._turn._replace(flush_later=None)  # which holds the caller's tensors

    # Preparing a layer's call.

    def prepare(self, call: Call) -> Prepared | None:
        context = self.context
        if call.unit not in context.layers:
            return self.inner.prepare(call)
        if not context.forward_finished:
            self._before_layer(call)
        split = self._split
        if split is None:
            return self.inner.prepare(call)
        prepared = self.inner.prepare(call._replace(rows=split.own))
        if not isinstance(prepared, PackedCall):
            return self._without_cache(prepared)
        if not context.forward_finished:
            context.step.layout.cached = split
            context.step.layout.reused_rows = split.reused
            if self._filling is not None:
                self._filling.fill(call.unit, self._numbers[call.unit], call.arguments)
            if self._shortcut is not None:
                self._known = self._shortcut.known(self._numbers[call.unit], prepared)
        return self._with_cached_keys(split, prepared)

    def _without_cache(self, prepared: Prepared | None) -> Prepared | None:
        if self.context.step.layout.cached is not None:
            raise CannotShare("a layer must see the whole batch")
        self._split = None
        return prepared

    def _before_layer(self, call: Call) -> None:
        number = self._layers_run
        self._layers_run += 1
        is_expected = self._numbers.get(call.unit) == number
        if number == 0 and is_expected:
            try:
                self._split = self._new_split(call)
            except (CannotShare, CopiesDiffer, Unsupported) as cause:
                self._turn.cache.release([])  # which forgets this pass's inputs, if they are all that it has
                self._sharing.warn(cause)
        elif self._split is not None:
            hidden = first_tensor(call.arguments)
            if not is_expected or _mark(hidden) != self._last_output:
                raise CannotShare(BETWEEN_LAYERS)
            self._inputs.later_layer(number, call.arguments, hidden)

    def _obstacle_at_first_layer(self, call: Call) -> str | None:
        """What only the first layer's real inputs can show."""
        layout = self.context.step.layout
        packer = self.context.packer
        leaves = pytree.tree_leaves(call.arguments)
        planned = self._turn.cache.plan.batches[self._turn.turn]
        if self._random_state.has_moved():
            return "dropout or noise changes the embeddings. Turn off the embeddings' dropout and NEFTune"
        if not layout.compact:
            return "the batch's mask cannot be read. Pass a 2-D attention_mask"
        if any(map(is_sharded, leaves)):
            return "the layers' input is sharded"
        if planned is None or planned.ids.shape != layout.shape:
            return OTHER_DOCUMENTS
        return packer.model_inputs().obstacle or packer.obstacle_in_graph(leaves, packer.packing)

    def _new_split(self, call: Call) -> Split | None:
        context = self.context
        if obstacle := self._obstacle_at_first_layer(call):
            raise CannotShare(obstacle)
        cache, turn, flush_later = self._turn
        may_take_shortcut = cache.trains and self._comparing is None and shortcut.is_possible(context)
        if not cache.held:
            cache.shortcuts = shortcut.turns_with_shortcut(cache.plan) if may_take_shortcut else frozenset()
        split = Split(cache, turn, context.packer.packing, flushes_all=flush_later is None)
        if not split.rows:
            return None
        self._inputs = InputCheck(context.packer, split)
        later_masks: list[object] = [context.made_masks[i] for i in context.facts.later_masks or ()]
        self._inputs.first_layer(call.arguments, later_masks, context.step.count_labels())
        self._outputs = Outputs(split, context.step)
        if split.new is not None:
            self._filling = Filling(context, split, split.new, self._comparing)
        if split.unknown is not None and may_take_shortcut and cache.returns_tensors:
            self._shortcut = shortcut.Shortcut(context, split, split.unknown)
        return split

    def _with_cached_keys(self, split: Split, packed: PackedCall) -> PackedCall:
        context = self.context
        unit = packed.call.unit
        number = self._numbers[unit]
        is_compiled = unit in context.survey.compiled
        if split.is_last_use and not (context.forward_finished or is_compiled):
            split.cache.drop_values(table_names(number))
        learns = _learns(packed)

        def make_mask(original: object, spans: Spans) -> CachedMask:
            mask = CachedMask(context.tree_mask(original, spans), split, number, learns)
            if is_compiled:
                mask.vary_lengths()
            return mask

        is_last = unit is context.facts.layers[-1]
        return packed._replace(make_mask=make_mask, result_rows=split.packing if is_last else packed.result_rows)

    # Running it.

    def run(self, prepared: Prepared) -> Any:
        split = self._split
        if split is None or prepared.call.unit not in self._numbers:
            return self.inner.run(prepared)
        assert isinstance(prepared, PackedCall)
        unit = prepared.call.unit
        is_last = unit is self.context.facts.layers[-1]
        self._has_side_outputs |= bool(prepared.side_counts)  # a checkpoint's second run collects none
        if self._needs_no_layer(split):
            return self._outputs.all_cached() if is_last else tensors_in(prepared.arguments.leaves)[0]
        known, self._known = self._known, None
        if known is None:
            result = self._with_same_dropout(split, prepared)
        else:
            result = shortcut.run_known(known, self.inner.run, prepared)
        if not (is_last or prepared.side_counts):
            return result
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):  # hides it from a checkpoint
            rows = prepared.arguments.packing
            self._outputs.join_side_outputs(self._numbers[unit], prepared.side_counts, rows)
            if not is_last:
                return result
            join = functools.partial(
                self._outputs.join, learns=_learns(prepared), compares=not self.context.forward_finished
            )
            return mapped(result, lambda x: join(rows.gathered(x)) if isinstance(x, Tensor) else x)

    def _needs_no_layer(self, split: Split) -> bool:
        """A pass with no rows of its own needs none. Other ranks may wait for a layer's hooks, though."""
        if not (split.is_all_cached and split.cache.returns_tensors):
            return False
        return not (
            self.context.step.filters or self._has_side_outputs or has_other_ranks() or self._sharing.is_sharded
        )

    def _with_same_dropout(self, split: Split, packed: PackedCall) -> Any:
        """The rows that are flushed draw what they drew when they were cached."""
        unit = packed.call.unit
        if not (split.flushing and self.context.facts.packable[unit].behaviour.has_dropout):
            return self.inner.run(packed)
        sees_checkpoints = not self.context.step.filters  # a filtered layer keeps what it drew
        dropout = SeededDropout(split, packed.arguments.packing, split.flushing, self._numbers[unit], sees_checkpoints)
        if not checkpoints.starts_in_forward(unit.module):
            return dropout.run(self.inner.run, packed)
        with checkpoints.around_both_runs(unit.module, dropout.run):
            return self.inner.run(packed)

    def finish(self, prepared: Prepared, result: Any) -> Any:
        """Cached rows have no hidden states between the layers, so no other code than the next layer may read those."""
        result = self.inner.finish(prepared, result)
        context = self.context
        unit = prepared.call.unit
        is_before_a_layer = unit in self._numbers and unit is not context.facts.layers[-1]
        if self._split is None or context.forward_finished or not is_before_a_layer:
            return result
        output = tensors_in(result)[0]
        if type(output) is LazyBatch:
            output.before_reading = functools.partial(_refuse_reading, self._split.cache.trains)
        self._last_output = _mark(output)
        return result


def _learns(packed: PackedCall) -> bool:
    """Whether the layer's keys and values have any use for a gradient."""
    if any(isinstance(x, Tensor) and x.requires_grad for x in packed.arguments.leaves):
        return True
    return any(p.requires_grad for p in packed.call.unit.module.parameters())
