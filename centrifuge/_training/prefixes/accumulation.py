"""Goes through the micro-batches of one optimizer step, and lets no gradient be used while some is still owed."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from centrifuge._runtime import private
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._training.prefixes.cache import PrefixCache
from centrifuge._training.prefixes.plan import Plan
from centrifuge._training.prefixes.tokens import Tokens

TURN_OFF = "To share within each micro-batch alone, patch with whole_step=False."
_ENDED_EARLY = (
    "This gradient is incomplete. Centrifuge computes a shared prefix's gradient with the last micro-batch that has "
    "the prefix, and the loop ended before that one's backward. Run all micro-batches of a step, or call zero_grad() "
    f"to start anew. {TURN_OFF}"
)


class _Incomplete(Tensor):
    """Takes the place of a gradient, and raises at any use."""

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(_ENDED_EARLY)


class Call(NamedTuple):
    """A model's n-th pass of a turn, with or without gradient. Passes may differ in ways that we cannot see."""

    model: Hashable
    trains: bool
    number: int


class Accumulation:
    """`parameters` are those of each model that takes part."""

    def __init__(self, batches: Sequence[dict[str, Tokens]], parameters: dict[Hashable, list[nn.Parameter]]) -> None:
        names = dict.fromkeys(name for batch in batches for name in batch)
        self.plans = [plan for name in names if (plan := Plan([batch.get(name) for batch in batches])).pays]
        self.turn, self.turns, self.parameters, self.has_matched = 0, len(batches), parameters, False
        self.caches: dict[tuple[Call, Plan], PrefixCache] = {}
        self._passes = Counter[tuple[Hashable, bool]]()
        self._hook: Any = None
        self.is_over = self.advances_itself = False  # after each pass, where those have no backward

    def call(self, model: Hashable, trains: bool) -> Call:
        self._passes[model, trains] += 1
        return Call(model, trains, self._passes[model, trains])

    def cache(self, call: Call, ids: Tensor, seed: Callable[[], int]) -> PrefixCache | None:
        """The call's cache, if these are the tokens that were planned for this turn, and they have a shared prefix."""
        given = ids.cpu().numpy()
        for plan in self.plans if self.turn < self.turns else ():
            if (tokens := plan.batches[self.turn]) is not None and numpy.array_equal(tokens.ids, given):
                self.has_matched = True
                if plan.nodes[self.turn] and (call, plan) not in self.caches:
                    self.caches[call, plan] = PrefixCache(plan, call.trains, seed())
                    self._hook = self._hook or register_optimizer_step_pre_hook(self._before_optimizer)
                return self.caches[call, plan] if plan.nodes[self.turn] else None
        return None

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for key, cache in list(self.caches.items()):
            if not stepped.isdisjoint(map(id, self.parameters[key[0].model])):
                if cache.owing:
                    raise RuntimeError(
                        "The optimizer was called before the last micro-batch's backward, while the gradient of a "
                        f"shared prefix is still owed. Give whole_step the micro-batches of one step. {TURN_OFF}"
                    )
                cache.turn = None
                del self.caches[key]

    def overdue(self, calls: Callable[[Call], bool]) -> list[PrefixCache]:
        """The caches of these calls that owe gradient which no later turn would pay."""
        found = (cache for (call, _), cache in self.caches.items() if calls(call))
        return [cache for cache in found if any(node.last <= self.turn for node in cache.owing)]

    def advance(self) -> None:
        """Moves on to the next micro-batch, after a backward."""
        for cache in self.overdue(lambda _: True):
            if has_other_ranks():
                raise RuntimeError(
                    "The last micro-batch with a shared prefix ran no backward through the model, and this rank "
                    f"cannot make up for it alone. {TURN_OFF}"
                )
            cache.settle()
        for cache in self.caches.values():
            cache.turn = None
            cache.release([node for node in cache.held if node.last <= self.turn])
        self.turn += 1
        self._passes.clear()

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        for (call, _), cache in self.caches.items():
            if cache.owing:
                _spoil(self.parameters[call.model])
            cache.turn, cache.tables, cache.held = None, {}, {}
        self.caches, self.is_over = {}, True


def _spoil(parameters: Iterable[nn.Parameter]) -> None:
    for p in (p for p in parameters if p.requires_grad):
        p.grad = private.without_memory(_Incomplete, p.shape, dtype=p.dtype, device=p.device)
