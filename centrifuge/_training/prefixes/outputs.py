"""Puts a pass's own rows of the layers' outputs among the cached ones, and tells the cache of its backward."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._training.history import History
from centrifuge._training.packing.arguments import output_rows
from centrifuge._training.packing.rows import Packing
from centrifuge._training.prefixes.cache import PrefixCache
from centrifuge._training.prefixes.gradients import TURN_OFF, hook_obstacle
from centrifuge._training.prefixes.split import CHECKED, OUTPUT, CannotShare, Split
from centrifuge._training.probe.conditions import FP8_TOLERANCE, tolerance
from centrifuge._training.step import Step
from centrifuge._training.strategies.packed_calls import side_outputs


def check_recomputed(found: Tensor, cached: Tensor, history: History) -> None:
    """The last micro-batch recomputes the prefix, and checks its rows against the cached ones."""
    bound = FP8_TOLERANCE if history.uses_fp8 else 8 * tolerance([found], found.device, 1e-4)
    found, cached = (x.detach().flatten(1).float() for x in (found, cached))
    if ((found - cached).norm(dim=1) / cached.norm(dim=1)).nanmedian() > bound:
        raise RuntimeError(
            "The model has changed between the micro-batches of one step: a shared prefix now gives other "
            f"results than those that were cached. {TURN_OFF}"
        )


def check_backward(cache: PrefixCache, turn: int, *_: Tensor) -> None:
    """At the start of a backward that will add to the pending gradient, or flush it."""
    if cache.turn != turn or not private.accumulates_into_leaves():
        raise RuntimeError(
            "A micro-batch that shares a prefix with others needs a plain backward() in its own turn: not after "
            f"the next one has begun, and not torch.autograd.grad or backward(inputs=). {TURN_OFF}"
        )
    if hook := hook_obstacle(cache.state.snapshot.parameters, with_accumulators=False):
        raise RuntimeError(
            f"Centrifuge cannot go on sharing a prefix in this step. A hook was added in mid-step: {hook}. {TURN_OFF}"
        )


class _Marked(torch.autograd.Function):
    """The identity, with a node that takes a weak reference, unlike PyTorch's own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Outputs:
    """For one pass."""

    def __init__(self, split: Split, step: Step) -> None:
        self._split = split
        self._step = step
        self._joined_sides: list[Tensor] = []
        self._last_node: weakref.ref[Any] | None = None
        self._has_had_backward = False

    def join_side_outputs(self, layer: int, counts_before: dict[str, int], rows: Packing) -> None:
        """Joins, in place, those that this layer has just added for these rows."""
        for key, count in counts_before.items():
            values = side_outputs()[key]
            values[count:] = [self._join_side((key, layer, i), x, rows) for i, x in enumerate(values[count:])]

    def _join_side(self, name: Hashable, own: Tensor, packing: Packing) -> Tensor:
        split = self._split
        if name not in split.cache.tables:
            raise CannotShare(
                "the model's side outputs, such as router logits, differ from one micro-batch to the next"
            )
        rows = output_rows(own, (1, packing.count))
        joined = split.merge(name, own.requires_grad)(packing.gathered(rows)[0])
        if joined.requires_grad:
            joined.register_hook(self._refuse_side_alone)
            self._joined_sides.append(joined)
        return joined[None] if rows is own else joined

    def _refuse_side_alone(self, _: Tensor) -> None:
        node = self._last_node and self._last_node()
        if not (node and private.will_run(node)):
            raise RuntimeError(f"Where micro-batches share a prefix, add a balancing loss to the main one. {TURN_OFF}")

    def join(self, own: Tensor, learns: bool, compares: bool) -> Tensor:
        """The last layer's output, from [1, own, hidden] to [1, packed, hidden]."""
        split = self._split
        if split.flushing and compares:
            self._compare_with_cache(own)
        joined = split.merge(OUTPUT, learns)(own[0])[None]
        if split.flushing and self._joined_sides:  # so that those are flushed too, whether or not this loss reads them
            joined = joined + sum(x[:0].sum().to(joined) for x in self._joined_sides)
        self._joined_sides = []
        return self._watched(joined)

    def all_cached(self) -> Tensor:
        """The last layer's output, for a pass with no rows of its own."""
        return self._watched(self._split.read_all(OUTPUT)[None])

    def _compare_with_cache(self, own: Tensor) -> None:
        rows = self._split.flushed_among_own(own.device)
        if self._split.unknown is not None:  # the others may have come from the cache
            rows = rows[:CHECKED]
        slots = self._split.index(own.device).flushed_slots[rows]
        check_recomputed(own.detach()[0, rows], self._split.cache.tables[OUTPUT].values[slots], self._step.history)

    def _watched(self, joined: Tensor) -> Tensor:
        if not joined.requires_grad:
            return joined
        joined = _Marked.apply(joined)
        self._last_node = weakref.ref(joined.grad_fn)
        joined.register_hook(self._before_backward)
        return joined

    def _before_backward(self, _: Tensor) -> None:
        split = self._split
        cache = split.cache
        check_backward(cache, split.turn)
        if self._has_had_backward:  # which has carried what was pending
            cache.clear_pending_grad(split.flushing)
        self._has_had_backward = True
        cache.pending = (cache.pending | set(split.reading)) - set(split.flushing)
        if (named := self._step.named_rows()) is not None:
            split.note_named(named)
