"""Goes through the micro-batches of one optimizer step, and lets no gradient be used while some is still pending."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from centrifuge._runtime import private
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._training.layers import parallelism
from centrifuge._training.prefixes import gradients
from centrifuge._training.prefixes.cache import PrefixCache
from centrifuge._training.prefixes.gradients import TURN_OFF, Change, GradientWatch
from centrifuge._training.prefixes.plan import Plan
from centrifuge._training.prefixes.tokens import Array

_WHILE_PENDING = "between the micro-batches of one step, while the gradient of a shared prefix was still pending"


class PassKey(NamedTuple):
    """A model's n-th pass of a turn, with or without gradient. Passes may differ in ways that we cannot see."""

    model: Hashable
    trains: bool
    number: int


class Replan(NamedTuple):
    """A step is planned before the probe. This fits that plan to what a model's passes can do."""

    cuts: bool  # they are cut, and else take packed rows
    fit: Callable[[Plan], Plan]


class Accumulation:
    """One optimizer step's plans and caches, for the models that `join` it."""

    def __init__(self, plans: list[Plan], turns: int) -> None:
        self.plans = plans
        self.turn = 0  # the number of the micro-batch that is running
        self.turns = turns
        self.has_matched = False  # a pass has had the tokens that were planned
        self.parameters: dict[Hashable, list[nn.Parameter]] = {}
        self.caches: dict[tuple[PassKey, Plan], PrefixCache] = {}
        self.holds_gradient = True  # or else only passes with no gradient use a cache
        self.only_watches = False  # nothing is held, to see whether the gradients are left alone
        self.saw_use = False  # of the gradients or the weights, or another backward than a plain one in its turn
        self.first_weights: dict[Hashable, object] = {}  # a sample of each model's, while it only watches
        self.advances_itself = False  # after each pass, where those have no backward
        self.is_over = False
        self._passes = Counter[tuple[Hashable, bool]]()
        self._own_plans: dict[tuple[Hashable, Plan, bool], Plan] = {}  # each model's
        self._hook: Any = None
        self._watches: dict[Hashable, GradientWatch] = {}
        self._backwards: dict[Hashable, int] = {}  # each model's that has started and not ended

    @functools.cached_property
    def digest(self) -> int:
        """Of the tokens that the plans were made for."""
        batches = (tokens for plan in self.plans for tokens in plan.batches if tokens is not None)
        return zlib.crc32(b"".join(x.tobytes() for tokens in batches for x in (tokens.all_words(), tokens.documents)))

    def join(self, model: Hashable, parameters: list[nn.Parameter], watched: list[nn.Parameter]) -> None:
        """The `watched` parameters are those whose gradient a prefix's backward adds to."""
        self.parameters[model] = parameters
        watched = [] if parallelism.is_under_deepspeed() else [p for p in watched if p.requires_grad]
        self._watches[model] = GradientWatch(watched, functools.partial(self._on_use, model))

    def count_pass(self, model: Hashable, trains: bool) -> PassKey:
        self._passes[model, trains] += 1
        return PassKey(model, trains, self._passes[model, trains])

    def _replanned(self, model: Hashable, plan: Plan, replan: Replan) -> Plan:
        key = model, plan, replan.cuts
        if key not in self._own_plans:
            self._own_plans[key] = replan.fit(plan)
        return self._own_plans[key]

    def cache(self, key: PassKey, ids: Array, replan: Replan, seed: Callable[[], int]) -> PrefixCache | None:
        """The pass's cache, if these are the tokens that were planned for this turn, and they have a shared prefix."""
        if self.is_over or self.turn >= self.turns:
            return None
        for of_rows in self.plans:
            if (tokens := of_rows.batches[self.turn]) is not None and numpy.array_equal(tokens.ids, ids):
                self.has_matched = True
                plan = self._replanned(key.model, of_rows, replan)
                if not plan.nodes[self.turn] or (key.trains and not self.holds_gradient):
                    return None
                if (key, plan) not in self.caches:
                    self.caches[key, plan] = PrefixCache(plan, key.trains, seed())
                    self._hook = self._hook or register_optimizer_step_pre_hook(self._at_optimizer)
                return self.caches[key, plan]
        return None

    # The gradients, from one backward to the next.

    def _has_pending_grad(self, model: Hashable) -> bool:
        return any(cache.pending for (key, _), cache in self.caches.items() if key.model is model)

    def _on_use(self, model: Hashable) -> None:
        if self._has_pending_grad(model):
            raise RuntimeError(gradients.INCOMPLETE)
        self.saw_use = True
        self._watches[model].stop()

    def _change(self, model: Hashable) -> Change:
        """A backward that failed has left a part of its gradient in the cache, and a part on the parameters."""
        watch = self._watches[model]
        if self._backwards.get(model, private.backward_pass()) == private.backward_pass():
            return watch.change()
        return Change.CLEARED if watch.are_all_zero() else Change.OTHER

    def _check_gradients(self) -> None:
        """Raises if they have changed while some is pending. Once they are cleared, what is pending goes with them."""
        for model in self._watches:
            if self.is_over or not (self._has_pending_grad(model) or self.only_watches):
                self._backwards.pop(model, None)
                continue
            change = self._change(model)
            if change is Change.NONE:
                continue
            if not self._has_pending_grad(model):
                self.saw_use = True
            elif change is Change.CLEARED:
                self.close()
            elif model in self._backwards:
                raise RuntimeError(f"A backward failed {_WHILE_PENDING}. Call zero_grad() before you go on.")
            else:
                raise RuntimeError(f"The model's gradients were changed {_WHILE_PENDING}. {TURN_OFF}")

    def before_pass(self, model: Hashable) -> None:
        self._check_gradients()
        self._watches[model].uncover()

    def after_pass(self, model: Hashable, outputs: list[Tensor], is_compiled: bool) -> None:
        """`outputs` are the backbone's. The compiler, which goes on with the head, cannot read a cover."""
        if not is_compiled:
            self._watches[model].cover()
        for x in outputs:
            if x.requires_grad:
                x.register_hook(functools.partial(self._before_backward, model, self.turn))

    def _before_backward(self, model: Hashable, turn: int, _: Tensor) -> None:
        if turn != self.turn or not private.accumulates_into_leaves():
            self.saw_use = True
        if self.is_over or self._backwards.get(model) == private.backward_pass():
            return
        watch = self._watches[model]
        # The head's backward has run by now, and would show on gradients that are not covered.
        if watch.is_covered and self._change(model) is not Change.NONE:
            if self._has_pending_grad(model):
                raise RuntimeError(f"The model's gradients were changed {_WHILE_PENDING}. {TURN_OFF}")
            self.saw_use = True
        watch.stop()
        self._backwards[model] = private.backward_pass()
        finish = functools.partial(self._after_backward, model)
        private.after_backward(lambda: private.after_backward(finish))  # after those of DDP and FSDP

    def _after_backward(self, model: Hashable) -> None:
        self._backwards.pop(model, None)
        if self._has_pending_grad(model) or (self.only_watches and self.turn < self.turns - 1):
            self._watches[model].start()

    def _at_optimizer(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An optimizer may get the last backward as a closure, as under Lightning. It steps after that."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._before_optimizer(optimizer)

        def checked() -> Any:
            loss = closure()
            self._before_optimizer(optimizer)
            return loss

        return ((optimizer, checked, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": checked})

    def _before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._check_gradients()
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for key, cache in list(self.caches.items()):
            if not stepped.isdisjoint(map(id, self.parameters[key[0].model])):
                if cache.pending:
                    raise RuntimeError(
                        "The optimizer was called before the last micro-batch's backward, while the gradient of a "
                        f"shared prefix is still pending. Give whole_step the micro-batches of one step. {TURN_OFF}"
                    )
                cache.turn = None
                del self.caches[key]

    # The turns.

    def overdue(self, only: PassKey | None = None) -> list[PrefixCache]:
        """The caches with a pending gradient that no later turn would flush."""
        found = (cache for (key, _), cache in self.caches.items() if only in (None, key))
        return [cache for cache in found if any(node.last <= self.turn for node in cache.pending)]

    def advance(self) -> None:
        """Moves on to the next micro-batch, after a backward."""
        self._check_gradients()
        for cache in self.overdue():
            if has_other_ranks():
                raise RuntimeError(
                    "The last micro-batch with a shared prefix ran no backward through the model, and this rank "
                    f"cannot make up for it alone. {TURN_OFF}"
                )
            cache.flush()
        for cache in self.caches.values():
            cache.turn = None
            cache.release([node for node in cache.held if node.last <= self.turn])
        self.turn += 1
        self._passes.clear()

    def close(self) -> None:
        """Ends the step. Gradients that still lack a part raise from now on, unless they have been cleared."""
        incomplete = [x for x in self._watches if self._has_pending_grad(x) and self._change(x) is not Change.CLEARED]
        for watch in self._watches.values():
            watch.stop()
        for model in incomplete:
            gradients.spoil(self.parameters[model])
        if self._hook is not None:
            self._hook.remove()
        for cache in self.caches.values():
            cache.turn = None
            cache.tables = {}
            cache.prefixes = {}
            cache.held = {}
        self.caches = {}
        self.is_over = True
