"""A patched model's part in an `Accumulation`: which cache a pass uses, and how a debt is paid out of turn."""

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime.private import modules_of
from centrifuge._runtime.snapshot import Snapshot
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.filtering.choice import Batch
from centrifuge._training.filtering.step import Step
from centrifuge._training.history import History
from centrifuge._training.model import order, stacks, switches
from centrifuge._training.model.cached import CachedPass
from centrifuge._training.model.switches import Switches
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.packer import UNREAD, Request
from centrifuge._training.packing.trials import random_state
from centrifuge._training.prefixes import gradients, grouping, tokens
from centrifuge._training.prefixes.accumulation import Accumulation, Call
from centrifuge._training.prefixes.cache import PrefixCache
from centrifuge._training.prefixes.gradients import TURN_OFF
from centrifuge._training.prefixes.plan import Plan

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
        if self.accumulation is None or self.accumulation.is_over:
            return None
        self.accumulation.before_pass(self)
        if self.accumulation.only_watches:
            found = switches.weights(self.accumulation.parameters[self], self.is_sharded)
            self.accumulation.saw_use |= found != self.accumulation.first_weights.setdefault(self, found)
        return self.accumulation.call(self, torch.is_grad_enabled())

    def _check_debt(self, cache: PrefixCache) -> bool:
        """Whether the weights are those that the cache was computed with."""
        assert self.accumulation is not None
        is_current = cache.state.weights == switches.weights(self.accumulation.parameters[self], self.is_sharded)
        if cache.owing and not is_current:
            raise RuntimeError(
                "The model's weights changed between the micro-batches of one step, while the gradient of a shared "
                f"prefix was still owed. {TURN_OFF}"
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
        if call.trains and not cache.held and (reason := gradients.hook_obstacle(parameters, with_accumulators=False)):
            self.refuse(reason, for_good=False)  # it has come since the plan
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

    def end(self, call: Call | None, output: Any, is_compiled: bool) -> None:
        """Ends a pass. Gradient for a cached prefix that it should have carried is computed now, before DDP's last
        backward.
        """
        if call is None or self.accumulation is None:
            return
        if call.trains:
            for cache in self.accumulation.overdue(lambda other: other == call):
                if cache.turn is None:
                    cache.settle()
        self.accumulation.after_pass(self, tensors_in(output), is_compiled)
        if self.accumulation.advances_itself:
            self.accumulation.advance()

    def _pay(self, cache: PrefixCache, turn: int, request: Request) -> None:
        """Runs the micro-batch of an earlier turn again, for nothing but the gradient that is owed."""
        why = self.obstacle or "the last micro-batch that has it did not come as planned"
        if self.is_sharded:
            raise RuntimeError(
                f"Centrifuge owes a shared prefix its gradient, and cannot pay, as {why}. One rank of a sharded "
                f"model cannot make up for that alone. {TURN_OFF}"
            )
        assert self.accumulation is not None
        self.refuse(why, for_good=False)
        self._check_debt(cache)
        self.accumulation.before_pass(self)
        patch, cached = self.patch, CachedPass(self, cache, turn, None)
        step = Step(patch.settings, None, History(warnings=patch.history.warnings), Batch(), 0)
        with torch.enable_grad(), Snapshot(modules_of(patch.model)), cache.state.switches.restored():
            output = patch.attempt(step, request.copy(), None, cached)[0]
            if cached.split is None:
                raise RuntimeError(
                    f"Centrifuge owes a shared prefix its gradient, and cannot pay, as {why}. {TURN_OFF}"
                )
            first: Tensor = tensors_in(output)[0]
            self.accumulation.after_pass(self, [first], is_compiled=False)
            with torch.autocast(first.device.type, enabled=False):
                (first.sum() * 0).backward()
        cache.release(cached.split.paying)


def _with_rotary_tables(read: list[dict[str, tokens.Tokens]], config: Any) -> list[dict[str, tokens.Tokens]]:
    """Some rotary embeddings change with the batch's length, and a prefix's keys with them.

    A long batch then shares only with long ones. Where it may leave its table to later ones, none of those shares.
    """
    for limit in order.rotary_limits(config):
        is_long = [any(x.positions.max() + 1 >= limit.length for x in batch.values()) for batch in read]
        if limit.is_remembered and any(is_long):
            read = [batch if turn < is_long.index(True) else {} for turn, batch in enumerate(read)]
        read = [{name: _set_apart_if_long(x, limit.length) for name, x in batch.items()} for batch in read]
    return read


def _set_apart_if_long(batch: tokens.Tokens, limit: int) -> tokens.Tokens:
    return batch._replace(positions=batch.positions + 2**30) if limit <= batch.positions.max() < 2**30 else batch


def _plans(read: list[dict[str, tokens.Tokens]]) -> list[Plan]:
    names = dict.fromkeys(name for batch in read for name in batch)
    return [plan for name in names if (plan := Plan([batch.get(name) for batch in read])).pays]


def _saved(plans: list[Plan]) -> int:
    return sum(plan.saved for plan in plans)


def rows_to_compute(batches: list[Any]) -> int:
    """An estimate, for micro-batches that run in this order."""
    read = [tokens.read(batch) for batch in batches]
    distinct = sum(grouping.distinct_rows([grouping.Summary.of(x)]) for batch in read for x in batch.values())
    return distinct - _saved(_plans(read))


def in_order(batches: list[Any]) -> list[Any]:
    """Those with one prefix after each other. The same list, if they have no prefix to share."""
    read = [tokens.read(batch) for batch in batches]
    places = grouping.depth_first(read)
    is_better = places != sorted(places) and _plans([read[i] for i in places])
    return [batches[i] for i in places] if is_better else batches


def plan(
    batches: list[Any], patches: Sequence["Patch"], obstacle: str | None = None, trains: bool = True
) -> Accumulation:
    """Plans a step's micro-batches. With an `obstacle`, or a hook on a parameter, no gradient is held back."""
    given = [tokens.read(batch) for batch in batches]
    read = _with_rotary_tables(given, patches[0].config)
    accumulation = Accumulation(_plans(read), len(batches))
    has_lost_some = sum(map(len, read)) < sum(map(len, given))
    if has_lost_some and _saved(_plans(given)) > _saved(accumulation.plans):
        patches[0].sharing.refuse("dynamic RoPE gives each long one a table of its own", for_good=False)
    if not accumulation.plans:
        return accumulation
    for patch in patches:
        patch.sharing.is_sharded = stacks.shards(patch.model)
        accumulation.join(patch.sharing, [*patch.model.parameters()], [*patch.backbone.module.parameters()])
        if trains:
            obstacle = obstacle or gradients.hook_obstacle(patch.model.parameters())
    if obstacle:
        accumulation.holds_gradient = False
        patches[0].sharing.refuse(obstacle, for_good=False)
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
    if accumulation.turn == accumulation.turns and not accumulation.is_over:
        accumulation.close()
        if sharings and not (accumulation.has_matched or sharings[0].obstacle):
            sharings[0].refuse("the model is not called on their input_ids, each in its turn", for_good=False)
