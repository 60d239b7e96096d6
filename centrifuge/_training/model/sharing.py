"""A patched model's part in an `Accumulation`: which cache a pass uses, and how a debt is paid out of turn."""

import functools
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.filtering.choice import Batch
from centrifuge._training.filtering.step import Step
from centrifuge._training.history import History
from centrifuge._training.model import stacks, switches
from centrifuge._training.model.cached import CachedPass
from centrifuge._training.model.switches import Switches
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.packer import UNREAD, Request
from centrifuge._training.packing.probe import random_state
from centrifuge._training.prefixes import grouping, tokens
from centrifuge._training.prefixes.accumulation import TURN_OFF, Accumulation, Call
from centrifuge._training.prefixes.cache import PrefixCache

if TYPE_CHECKING:
    from centrifuge._training.model.state import Patch

AGAIN = "a shared prefix again in each micro-batch"
_NOT_FOR_LAYERS = *UNREAD, "num_items_in_batch", "logits_to_keep", "labels"


class _State(NamedTuple):
    switches: Switches
    weights: list[Any]


def _keywords(request: Request) -> dict[str, Any]:
    """The call's plain arguments, which have no entry for each token."""
    named = (dict(enumerate(request.args)) | request.kwargs).items()
    given = {str(name): x for name, x in named if name not in _NOT_FOR_LAYERS}
    return {name: x for name, x in given.items() if type(x) in (bool, int, float, str) or getattr(x, "ndim", 1) == 0}


class Sharing:
    """Lives as long as the patch. After an `obstacle` that the plan could not foresee, it shares no more."""

    def __init__(self, patch: "Patch") -> None:
        self.patch = patch
        self.accumulation: Accumulation | None = None
        self.obstacle: str | None = None
        self.is_sharded = self.is_rehearsed = False

    def refuse(self, reason: object, for_good: bool = True) -> None:
        self.obstacle = self.obstacle or (str(reason) if for_good else None)
        self.patch.history.warn_of_work(AGAIN, reason)

    def call(self) -> Call | None:
        """Counts a pass."""
        return None if self.accumulation is None else self.accumulation.call(self, torch.is_grad_enabled())

    def _check_debt(self, cache: PrefixCache) -> bool:
        """Whether the weights are those that the cache was computed with."""
        assert self.accumulation is not None
        is_current = cache.state.weights == switches.weights(self.accumulation.parameters[self], self.is_sharded)
        was_cleared = cache.witness is not None and cache.witness.grad is None and "deepspeed" not in sys.modules
        if cache.owing and (was_cleared or not is_current):
            raise RuntimeError(
                f"The model's {'gradients were cleared' if is_current else 'weights changed'} between the "
                f"micro-batches of one step, while the gradient of a shared prefix was still owed. {TURN_OFF}"
            )
        return is_current

    def begin(self, call: Call | None, request: Request) -> CachedPass | None:
        given = tensors_in((request.args[:1], request.kwargs.get("input_ids")))
        if call is None or self.accumulation is None or self.obstacle or not given or given[0].dim() != 2:
            return None
        device, parameters = given[0].device, self.accumulation.parameters[self]
        cache = self.accumulation.cache(call, given[0], lambda: zlib.crc32(random_state(device)[-1].numpy().tobytes()))
        if cache is None:
            return None
        if call.trains and not self.patch.trains:
            self.refuse("the model is in eval mode", for_good=False)
            return None
        if cache.held:
            is_current, change = self._check_debt(cache), cache.state.switches.difference(_keywords(request))
            if change and cache.owing:
                self.refuse(f"{change} changes from one to the next")
                return None
            if change or not is_current:
                cache.settle()
        if not cache.held:
            found = Switches(self.patch.backbone.module, parameters, _keywords(request))
            cache.state = _State(found, switches.weights(parameters, self.is_sharded))
        again = functools.partial(self._pay, cache, self.accumulation.turn, request.copy())
        return CachedPass(self, cache, self.accumulation.turn, again)

    def end(self, call: Call | None) -> None:
        """Ends a pass. Gradient for a cached prefix that it should have carried is computed now, before DDP's last
        backward.
        """
        if call is not None and self.accumulation is not None and call.trains:
            for cache in self.accumulation.overdue(lambda other: other == call):
                if cache.turn is None:
                    cache.settle()
        if self.accumulation is not None and self.accumulation.advances_itself:
            self.accumulation.advance()

    def _pay(self, cache: PrefixCache, turn: int, request: Request) -> None:
        """Runs the micro-batch of an earlier turn again, for nothing but the gradient that is owed."""
        why = self.obstacle or "the last micro-batch that has it did not come as planned"
        if self.is_sharded:
            raise RuntimeError(
                f"Centrifuge owes a shared prefix its gradient, and cannot pay, as {why}. One rank of a sharded "
                f"model cannot make up for that alone. {TURN_OFF}"
            )
        self.refuse(why)
        self._check_debt(cache)
        patch, cached = self.patch, CachedPass(self, cache, turn, None)
        step = Step(patch.settings, None, History(warnings=patch.history.warnings), Batch(), 0)
        with torch.enable_grad(), cache.state.switches.restored():
            output = patch.attempt(step, request.copy(), None, cached)[0]
            if cached.split is None:
                raise RuntimeError(
                    f"Centrifuge owes a shared prefix its gradient, and cannot pay, as {why}. {TURN_OFF}"
                )
            first: Tensor = tensors_in(output)[0]
            with torch.autocast(first.device.type, enabled=False):
                (first.sum() * 0).backward()
        cache.release(cached.split.paying)


def _position_table(config: Any) -> Callable[[tokens.Tokens], tokens.Tokens | None]:
    """Some rotary embeddings change with the batch's length, and a prefix's keys with them."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [x for x in (rope, *rope.values()) if isinstance(x, dict) and x.get("rope_type") in ("dynamic", "longrope")]

    def marked(batch: tokens.Tokens) -> tokens.Tokens | None:
        for kind in kinds:
            limit = kind.get("original_max_position_embeddings", config.max_position_embeddings)
            if kind["rope_type"] == "dynamic" and batch.positions.max() + 1 >= limit:
                return None
            if batch.positions.max() >= limit:
                return batch._replace(positions=batch.positions + 2**30)
        return batch

    return marked


def in_order(batches: list[Any]) -> list[Any]:
    return [batches[i] for i in grouping.depth_first(list(map(tokens.read, batches)))]


def plan(batches: list[Any], patches: Sequence["Patch"], reorder: bool) -> Accumulation:
    """Plans a step's micro-batches. With `reorder`, it sorts `batches` in place if they have a prefix to share."""
    marked, parameters = _position_table(patches[0].config), dict[Any, Any]()
    read = [{name: y for name, x in tokens.read(batch).items() if (y := marked(x)) is not None} for batch in batches]
    order = grouping.depth_first(read) if reorder else range(len(batches))
    if (accumulation := Accumulation([read[i] for i in order], parameters)).plans:
        batches[:] = [batches[i] for i in order]
    for patch in patches if accumulation.plans else ():
        parameters[patch.sharing], patch.sharing.is_sharded = list(patch.model.parameters()), stacks.shards(patch.model)
    return accumulation


@contextmanager
def turn(accumulation: Accumulation) -> Iterator[None]:
    """Around one micro-batch's passes and their backward."""
    sharings: list[Any] = list(accumulation.parameters)
    try:
        with all_swapped((vars(sharing), "accumulation", accumulation) for sharing in sharings):
            yield
            accumulation.advance()
    except BaseException:
        accumulation.close()
        raise
    if accumulation.turn == accumulation.turns:
        accumulation.close()
        if sharings and not (accumulation.has_matched or sharings[0].obstacle):
            sharings[0].refuse("the model is not called on their input_ids, each in its turn", for_good=False)
