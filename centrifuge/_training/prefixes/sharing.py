"""One model's part in an `Accumulation`: which cache each pass uses, and how a gradient is flushed out of turn."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._runtime import transfers
from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.private import modules_of, version_of
from centrifuge._runtime.rollback import Rollback
from centrifuge._runtime.sharding import is_sharded
from centrifuge._training.history import PREFIX_AGAIN, History
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.snapshot import ModelSnapshot
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.inputs import LEFT_PADDING
from centrifuge._training.packing.request import UNREAD, Request
from centrifuge._training.prefixes import gradients, media
from centrifuge._training.prefixes.accumulation import Accumulation, PassKey, Replan
from centrifuge._training.prefixes.cache import ModelState, PrefixCache
from centrifuge._training.prefixes.gradients import TURN_OFF
from centrifuge._training.prefixes.plan import Node, Plan

_NOT_FOR_LAYERS = *UNREAD, "num_items_in_batch", "logits_to_keep", "labels"


class CacheTurn(NamedTuple):
    """One pass's use of a cache."""

    cache: PrefixCache
    turn: int  # the number of its micro-batch
    flush_later: Callable[[], None] | None  # runs it again, for the rows that it caches. None: this is such a run

    @property
    def counts_from_first_token(self) -> bool:
        planned = self.cache.plan.batches[self.turn]
        return planned is not None and planned.left_padding is not None

    def record(self, filled: list[Node]) -> None:
        """After a pass that went through, and has put these nodes into the cache."""
        cache = self.cache
        if not cache.held:
            cache.state.snapshot.forget_changed()
        cache.turn = self.turn
        if self.flush_later is not None:
            cache.held.update(dict.fromkeys(filled, self.flush_later))


def _keywords(request: Request) -> dict[str, Any]:
    """The call's plain arguments, which have no entry for each token."""
    found = {}
    for name, x in request.named_arguments().items():
        if name in _NOT_FOR_LAYERS:
            continue
        if type(x) in (bool, int, float, str):
            found[name] = x
        elif getattr(x, "ndim", 1) == 0:
            found[name] = x.item()
    return found


def _first_values(parameters: list[nn.Parameter]) -> Tensor:
    """Fused optimizers and `.data` change a weight without changing its version, so one value of each is read too."""
    plain = [p.data for p in parameters if type(p) is nn.Parameter and p.numel() and p.dim() > 1 and not p.is_meta]
    values = [x.as_strided((1,), (1,)).to(plain[0].device) for x in plain if x.itemsize > 1]
    return torch.cat(values) if values else torch.zeros(0)


class Sharing:
    """Lives as long as the patch. `rerun` makes an exact pass of its own, and returns the backbone's output."""

    def __init__(
        self,
        model: nn.Module,
        backbone: nn.Module,
        config: Any,
        history: History,
        rerun: Callable[[Request, CacheTurn], Any],
    ) -> None:
        self.model = model
        self.backbone = backbone
        self.config = config
        self.history = history
        self.placeholders = media.placeholder_ids(getattr(model, "config", None))
        self._rerun = rerun
        self.accumulation: Accumulation | None = None
        self.obstacle: str | None = None  # that no plan could foresee. After one, it shares no more
        self.is_sharded = False
        self.common_seed: int | None = None  # under sequence parallelism, where a row may change its rank

    def warn(self, cause: object) -> None:
        self.history.warn_of_work(PREFIX_AGAIN, cause)

    def give_up(self, cause: object) -> None:
        self.obstacle = self.obstacle or str(cause)
        self.warn(cause)

    def _weights_and(self, *others: Tensor) -> tuple[list[Any], list[Tensor]]:
        """A sample of the weights, and the `others` on the host. All take one wait for the device."""
        assert self.accumulation is not None
        parameters = self.accumulation.parameters[self]
        if self.is_sharded:
            return [version_of(p) for p in parameters if is_sharded(p)], transfers.download(others)
        values, *arrived = transfers.download([_first_values(parameters), *others])
        return [*map(version_of, parameters), values.double().numpy().tobytes()], arrived

    def _weights(self) -> list[Any]:
        return self._weights_and()[0]

    def _seed(self, device: torch.device) -> int:
        """Of the dropout in a new cache's prefixes."""
        return zlib.crc32(RandomState.of(device).as_bytes()) if self.common_seed is None else self.common_seed

    def count_pass(self) -> PassKey | None:
        """None outside a planned step."""
        accumulation = self.accumulation
        if accumulation is None or accumulation.is_over:
            return None
        accumulation.before_pass(self)
        if accumulation.only_watches:
            weights = self._weights()
            accumulation.saw_use |= weights != accumulation.first_weights.setdefault(self, weights)
        return accumulation.count_pass(self, torch.is_grad_enabled())

    def _has_same_weights(self, cache: PrefixCache, weights: list[Any]) -> bool:
        """Whether the weights are those that the cache was computed with. Raises if its pending gradient needs them."""
        is_same = cache.state.weights == weights
        if cache.pending and not is_same:
            raise RuntimeError(
                "The model's weights changed between the micro-batches of one step, while the gradient of a shared "
                f"prefix was still pending. {TURN_OFF}"
            )
        return is_same

    def plan_for_rows(self, shiftable_length: int, plan: Plan) -> Plan:
        """A step is planned before the probe, as if left padding moved no positions. This model may differ."""
        padded = [x for x in plan.batches if x is not None and x.left_padding is not None]
        if all(x.ids.shape[1] <= shiftable_length for x in padded):
            return plan
        by_column = Plan([x and x.by_column() for x in plan.batches])
        if 2 * by_column.saved < plan.saved:
            self.warn(LEFT_PADDING)
        return by_column if by_column.pays else Plan([None] * len(plan.batches))

    def holds_packed_rows(self) -> bool:
        caches = {} if self.accumulation is None else self.accumulation.caches
        return any(cache.tables for (key, _), cache in caches.items() if key.model is self)

    def turn_for(self, key: PassKey | None, request: Request, trains: bool, replan: Replan) -> CacheTurn | None:
        """The cache for this pass, if its micro-batch has a prefix to share. `replan` fits the plan to the model."""
        accumulation = self.accumulation
        given = tensors_in((request.args[:1], request.kwargs.get("input_ids")))
        if key is None or accumulation is None or self.obstacle or not given or given[0].dim() != 2:
            return None
        weights, (ids,) = self._weights_and(given[0])
        cache = accumulation.cache(key, ids.numpy(), replan, functools.partial(self._seed, given[0].device))
        if cache is None:
            return None
        if key.trains and not trains:
            self.warn("the model is in eval mode. Call model.train()")
            return None
        parameters = accumulation.parameters[self]
        if key.trains and not cache.held and (hook := gradients.hook_obstacle(parameters, with_accumulators=False)):
            self.warn(hook)  # it has come since the plan
            return None
        if cache.held and not self._is_usable(cache, request, weights):
            return None
        if not cache.held:
            snapshot = ModelSnapshot(modules_of(self.backbone), parameters, parameters[0].device.type)
            cache.state = ModelState(snapshot, _keywords(request), weights)
        flush_later = functools.partial(self._flush, cache, accumulation.turn, request)
        return CacheTurn(cache, accumulation.turn, flush_later)

    def _is_usable(self, cache: PrefixCache, request: Request, weights: list[Any]) -> bool:
        """Empties a cache that the model has outdated, unless gradient is pending in it."""
        has_same_weights = self._has_same_weights(cache, weights)
        change = cache.state.snapshot.difference()
        if change is None and cache.state.keywords != _keywords(request):
            change = "a keyword of the model"
        if change and cache.pending:
            self.give_up(f"{change} changes from one micro-batch to the next. Keep it the same within a step")
            return False
        if change or not has_same_weights:
            cache.flush()
        return True

    def end_pass(self, key: PassKey | None, output: Any, is_compiled: bool) -> None:
        """A pending gradient that this pass should have taken on is flushed now, before DDP's last backward."""
        accumulation = self.accumulation
        if key is None or accumulation is None:
            return
        if key.trains:
            for cache in accumulation.overdue(key):
                if cache.turn is None:
                    cache.flush()
        accumulation.after_pass(self, tensors_in(output), is_compiled)
        if accumulation.advances_itself:
            accumulation.advance()

    def _flush(self, cache: PrefixCache, turn: int, request: Request) -> None:
        """Runs the micro-batch of an earlier turn again, for nothing but the pending gradient."""
        why = self.obstacle or "the last micro-batch with the prefix did not come as planned. Run them all, unchanged"
        failure = f"Centrifuge cannot finish the gradient of a shared prefix, as {why}."
        if self.is_sharded or parallelism.has_ranks_under_deepspeed():
            raise RuntimeError(f"{failure} One rank of a sharded model cannot make up for that alone. {TURN_OFF}")
        assert self.accumulation is not None
        self.warn(why)
        self._has_same_weights(cache, self._weights())
        self.accumulation.before_pass(self)
        cache.turn = None
        with torch.enable_grad(), Rollback(modules_of(self.model)), cache.state.snapshot.restored():
            output = tensors_in(self._rerun(request, CacheTurn(cache, turn, None)))[0]
            if cache.turn is None:  # the pass has not used the cache
                raise RuntimeError(f"{failure} {TURN_OFF}")
            self.accumulation.after_pass(self, [output], is_compiled=False)
            with torch.autocast(output.device.type, enabled=False):
                (output.sum() * 0).backward()
        cache.release([node for node in cache.plan.nodes[turn] if node in cache.held])
