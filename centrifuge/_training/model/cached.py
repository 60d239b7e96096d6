"""One pass through the layers that takes part of its rows from a prefix cache.

A layer first runs with no graph on the rows that are new to the cache, and then as usual on the pass's own rows. So
each layer's hooks fire once, as FSDP needs. After the last layer, all packed rows are together again.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy
import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import version_of
from centrifuge._runtime.sharding import has_other_ranks, is_sharded
from centrifuge._runtime.snapshot import Snapshot
from centrifuge._training.model import probing, stacks
from centrifuge._training.model.attention import CachedMask, FillingMask
from centrifuge._training.model.units import Restart, Unit
from centrifuge._training.packing import probe
from centrifuge._training.packing.arguments import (
    NeedsParts,
    NotRowWise,
    by_token,
    fingerprint,
    flatten,
    mapped,
    output_rows,
    tensors_in,
    token_axis,
)
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.packer import UNREAD, CopiesDiffer, Packed
from centrifuge._training.packing.trials import isolated, random_state
from centrifuge._training.prefixes.cache import PrefixCache
from centrifuge._training.prefixes.dropout import SeededDropout
from centrifuge._training.prefixes.gradients import TURN_OFF, hook_obstacle
from centrifuge._training.prefixes.split import KEPT, OUTPUT, CannotShare, Split
from centrifuge._training.prefixes.tokens import documents_of

if TYPE_CHECKING:
    from centrifuge._training.model.running import Running
    from centrifuge._training.model.sharing import Sharing

_BETWEEN = "the model's code reads or changes the hidden states between its layers"
_IN_PARTS = "a layer must see the whole batch"


def _side_outputs() -> dict[str, list[Any]]:
    """What the layers so far have returned on the side, such as router logits."""
    return {key: x for key, x in (private.output_collector().get() or {}).items() if isinstance(x, list)}


def _obstacle(now: "Running", leaves: list[Any]) -> str | None:
    """What shows before the first layer."""
    layout, request, surveys = now.step.layout, now.packer.request, now.surveys
    reasons = {
        "a layer mixes tokens by other means than attention, and its state is not cached": layout.mixes,
        _IN_PARTS: not (now.attends and layout.compact) or any(unit.in_parts for unit in surveys),
        "the layers' outputs are read, by a hook or for output_hidden_states": request.is_observed,
        "some rows see later ones": layout.looks_ahead,
        "the batch has a keep of its own": now.step.choice.batch.keep is not None,
        "ZeRO-3 or FSDP1 gathers weights inside the layers": now.gathers
        and any(stacks.gathers_inside(x.modules) for x in surveys.values()),
        "the layers' input is sharded": any(map(is_sharded, leaves)),
    }
    return next((reason for reason, holds in reasons.items() if holds), None) or now.packer.obstacle_to_caching(leaves)


def _with_dropout(dropout: SeededDropout, layer: nn.Module, call: Callable[[], Any]) -> Any:
    if (inside := private.inside_checkpoint(layer, dropout.run)) is None:
        return dropout.run(call)
    with inside:
        return call()


class _Marked(torch.autograd.Function):
    """The identity, with a node that takes a weak reference, unlike PyTorch's own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class CachedPass:
    """`again` is how the rows that it caches can be paid for out of turn. With none, this is such a pass."""

    def __init__(self, sharing: "Sharing", cache: PrefixCache, turn: int, again: Callable[[], None] | None) -> None:
        self.sharing, self.cache, self.turn, self.again = sharing, cache, turn, again
        self.split: Split | None = None
        # One rank of a sharded model cannot start a pass over. So its first one only tries the cache on the side.
        self.rehearses = sharing.is_sharded and not sharing.is_rehearsed
        self._device = next(sharing.patch.model.parameters()).device
        self._random = random_state(self._device)
        self._numbers: dict[Unit, int] = {}
        self._output: Any = None  # of the layer before, and its fingerprint
        self._new_rows: Tensor | None = None  # and what it gave for the rows that are new to the cache
        self._compared: dict[Hashable, object] = {}
        self._last_node: Callable[[], Any] = lambda: None
        self._sides: list[Tensor] = []
        self._has_sides, self._backward_passes = False, 0

    def refuse(self, reason: object, is_too_late: bool = True) -> None:
        self.sharing.refuse(reason)
        self.split = None
        if is_too_late and not self.rehearses:
            if self.sharing.is_sharded or self.again is None:
                raise RuntimeError(f"Centrifuge cannot share a prefix across micro-batches, as {reason}. {TURN_OFF}")
            raise Restart from None

    def begin(self, now: "Running", leaves: list[Any]) -> None:
        """Takes the first layer's arguments, with its input first."""
        layout, tokens = now.step.layout, self.cache.plan.batches[self.turn]
        documents = documents_of(layout.real(layout.device), layout.starts(layout.device))
        reason = _obstacle(now, leaves)
        if not all(map(torch.equal, self._random, random_state(self._device))):
            reason = "dropout or noise changes the embeddings"
        if tokens is None or not numpy.array_equal(documents, tokens.documents):
            reason = reason or "the model is called with other padding or documents than the micro-batch has"
        try:
            if reason:
                raise CannotShare(reason)
            split = Split(self.cache, self.turn, now.packer.packing, settles=self.again is None)
            self.split = split if split.rows else None
        except CannotShare as why:
            self.sharing.refuse(why, for_good=False)

    def _compare(self, now: "Running", split: Split, given: Any, hidden: Tensor, packed: Packed) -> None:
        """All that this layer reads of the shared rows must be what it read when they were cached."""
        layout, inputs, leaves = now.step.layout, list[Tensor](), list[Any]()
        flatten((given[0], {name: x for name, x in given[1].items() if name not in UNREAD}), leaves)
        masks = now.packer.masks_among(leaves)
        for i, x in enumerate(leaves):
            if not isinstance(x, Tensor) or i in masks or (x is hidden and self._output is not None):
                continue
            if (axis := token_axis(x, *layout.shape)) is not None and (mark := fingerprint(x)) not in self._compared:
                self._compared[mark] = x
                inputs.append(by_token(x, axis))
        for seen in map(now.packer.visibility, masks.values()):
            if seen.last is not None:
                raise CannotShare("some rows see later ones")
            if (name := id(seen)) not in self._compared:
                self._compared[name] = seen
                inputs.append(layout.keys_seen(seen))
        inputs += now.packer.origins()[0].values() if self._output is None else ()
        names = ((len(self._numbers), i) for i in range(len(inputs)))
        faults = [split.differs(name, split.packing.take(x.detach())[0]) for name, x in zip(names, inputs, strict=True)]
        if faults and torch.stack([x.to(layout.device) for x in faults]).any():
            raise CannotShare("the layers' inputs for the same tokens differ from one to the next")

    def _fill(self, now: "Running", split: Split, unit: Unit, given: Any, hidden: Tensor) -> None:
        """Computes this layer's keys and values of the rows that are new to the cache."""
        assert split.new is not None
        modules, number, calls = now.surveys[unit].modules, self._numbers[unit], list[None]()
        side = {key: list[Tensor]() for key in _side_outputs()}
        with (
            torch.no_grad(),
            probing.alone(now, unit.chain, modules),
            isolated(hidden.device),
            Snapshot(modules, in_place=False),
        ):
            if self._new_rows is not None:
                rows = LazyBatch.of(self._new_rows, split.new, self.refuse_reading)
                given = mapped(given, lambda x: rows if x is hidden else x)
            packed = now.packer.pack(given, split.new, trusted=True)
            code, (args, kwargs) = now.given(
                packed, unit.module.forward, FillingMask, split=split, layer=number, calls=calls
            )
            before, dropout = random_state(hidden.device), SeededDropout(split, split.new, split.filling, number)
            private.output_collector().set(side)
            check = self.sharing.patch.recomputation if self.cache.trains else None
            code = check.comparing(unit.name, code) if check else code
            results = tensors_in(result := dropout.run(code, *args, **kwargs))
            has_drawn = not all(map(torch.equal, before, random_state(hidden.device)))
            attentions = len(calls)
            if check and not has_drawn:  # these rows have no checkpoint
                private.output_collector().set(None)
                dropout.run(code, *args, **kwargs)
        if attentions != 1 or len(results) != 1:
            raise CannotShare(f"{unit.name} does not attend exactly once, or returns more than its hidden states")
        is_opaque = now.compiles(unit) or stacks.checkpoints_among(modules)
        if has_drawn or (dropout.calls and is_opaque and self.cache.trains):
            raise CannotShare(f"{unit.name} draws random numbers that cannot be drawn again, as compiled dropout does")
        self.cache.layers_with_dropout.update([number] if dropout.calls else ())
        for key, i, x in ((key, i, x) for key, values in side.items() for i, x in enumerate(values)):
            split.write((key, number, i), output_rows(x, (1, split.new.count))[0])
        self._new_rows = results[0]
        self.cache.returns_tensors &= result is results[0]
        if number == len(now.surveys) - 1:
            split.write(OUTPUT, results[0][0])

    def _prepare(self, now: "Running", split: Split, unit: Unit, given: Any) -> Packed:
        hidden = tensors_in(given)[0]
        if unit in self._numbers or (self._output is not None and self._output != self._mark(hidden)):
            raise CannotShare(_BETWEEN)
        self._numbers[unit] = len(self._numbers)
        packed = now.packer.pack(given, split.packing if self.rehearses else split.own)
        probing.check(now, unit, now.surveys[unit].modules, unit.module.forward, packed)
        if unit.findings.counts_calls:
            raise CannotShare(f"{unit.name} counts its calls, and may give other results in each")
        self._compare(now, split, given, hidden, packed)
        if split.new is not None:
            self._fill(now, split, unit, given, hidden)
        return packed

    @staticmethod
    def _mark(x: Tensor) -> Hashable:
        return (id(x.rows), x.made is None or not version_of(x.made)) if type(x) is LazyBatch else fingerprint(x)

    def _before_reading(self) -> None:
        """A checkpoint may copy its input, to offload it. The cached rows are zeros, and gradient there raises."""
        if torch.is_grad_enabled() or not self.cache.trains:
            self.refuse_reading()

    def refuse_reading(self) -> NoReturn:
        """Cached rows have no hidden states between the layers."""
        self.refuse(_BETWEEN)
        raise AssertionError

    def layer(self, now: "Running", unit: Unit, given: Any, as_usual: Callable[[], Any]) -> Any:
        if (split := self.split) is None:
            return as_usual()
        now.layer = unit
        try:
            packed = now.packer.pack(given, split.own, True) if now.is_over else self._prepare(now, split, unit, given)
            result = None if self.rehearses else self._run(now, split, unit, packed)
        except (CannotShare, NotRowWise, NeedsParts, CopiesDiffer) as reason:
            self.refuse(str(reason) or _IN_PARTS, is_too_late=now.step.layout.split is not None)
            return as_usual()
        result = as_usual() if self.rehearses else result
        self._output = None if now.is_over else self._mark(tensors_in(result)[0])
        return result

    def _run(self, now: "Running", split: Split, unit: Unit, packed: Packed) -> Any:
        modules, number, now.step.layout.split = now.surveys[unit].modules, self._numbers[unit], split
        learns = any(x.requires_grad for x in (*tensors_in(packed.leaves), *unit.module.parameters()))
        if not (split.reading or now.is_over or now.compiles(unit)) and len(split.paying) == len(self.cache.held):
            self.cache.drop_values([("k", number), ("v", number)])
        mask = functools.partial(CachedMask, split=split, layer=number, learns=learns)
        call = functools.partial(now.on_packed_rows, unit, modules, unit.module.forward, packed, True, mask)
        is_last = number == len(now.surveys) - 1

        # With no rows of its own, a pass needs no layer. Other ranks may wait for its hooks, though.
        self._has_sides |= bool(_side_outputs())  # which are not collected when a checkpoint runs the layer again
        is_idle = split.is_all_cached and self.cache.returns_tensors and not (now.step.filters or self._has_sides)
        is_idle = is_idle and not (has_other_ranks() or self.sharing.is_sharded)

        def run() -> Any:
            if is_idle:
                return (
                    self._watched(now, split, split.read_all(OUTPUT)[None]) if is_last else tensors_in(packed.leaves)[0]
                )
            before = {key: len(values) for key, values in _side_outputs().items()}
            if split.paying and number in self.cache.layers_with_dropout:
                result = _with_dropout(SeededDropout(split, split.own, split.paying, number), unit.module, call)
            else:
                result = call()
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):  # hides it from a checkpoint
                for key, start in before.items():
                    values = _side_outputs()[key]
                    values[start:] = [self._join_side(split, (key, number, i), x) for i, x in enumerate(values[start:])]
                if not is_last:
                    return result
                return mapped(result, lambda x: self._join(now, split, x, learns) if isinstance(x, Tensor) else x)

        result = now.run_packed(unit, run, split.packing if is_last else split.own)
        for x in () if is_last or now.is_over else tensors_in(result):
            vars(x).update({"before_reading": self._before_reading} if type(x) is LazyBatch else {})
        return result

    def _join_side(self, split: Split, name: Hashable, own: Tensor) -> Tensor:
        if name not in self.cache.tables:
            raise CannotShare("the model's side outputs differ from one to the next")
        rows = output_rows(own, (1, split.own.count))
        joined = split.merge(name, own.requires_grad)(rows[0])
        if joined.requires_grad:
            joined.register_hook(self._refuse_side_alone)
            self._sides.append(joined)
        return joined[None] if rows is own else joined

    def _refuse_side_alone(self, _: Tensor) -> None:
        if not ((node := self._last_node()) and private.will_run(node)):
            raise RuntimeError(f"Where micro-batches share a prefix, add a balancing loss to the main one. {TURN_OFF}")

    def _join(self, now: "Running", split: Split, own: Tensor, learns: bool) -> Tensor:
        if split.paying and not now.is_over:
            paid = split.index(own.device).paid
            found, wanted = (
                own.detach()[0, paid != 0].float(),
                self.cache.tables[OUTPUT].values[paid[paid != 0]].float(),
            )
            error = ((found - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)).nanmedian()
            bound = probe.FP8_TOLERANCE if now.step.history.uses_fp8 else 8 * probe.tolerance([own], own.device, 1e-4)
            if error > bound:
                raise RuntimeError(
                    "The model has changed between the micro-batches of one step: a shared prefix now gives other "
                    f"results than those that were cached. {TURN_OFF}"
                )
        joined = split.merge(OUTPUT, learns)(own[0])[None]
        if split.paying and self._sides:  # so that they pay, whether or not this loss reads them
            joined = joined + sum(x[:0].sum().to(joined) for x in self._sides)
        self._sides = []
        return self._watched(now, split, joined)

    def _watched(self, now: "Running", split: Split, joined: Tensor) -> Tensor:
        if joined.requires_grad:
            joined = _Marked.apply(joined)
            self._last_node = weakref.ref(joined.grad_fn)
            joined.register_hook(functools.partial(self._before_backward, split, now.step.choice))
        return joined

    def _before_backward(self, split: Split, choice: Any, _: Tensor) -> None:
        cache = self.cache
        if cache.turn != self.turn or not private.accumulates_into_leaves():
            raise RuntimeError(
                "A micro-batch that shares a prefix with others needs a plain backward() in its own turn: not after "
                f"the next one has begun, and not torch.autograd.grad or backward(inputs=). {TURN_OFF}"
            )
        if reason := hook_obstacle(cache.state.switches.parameters, with_accumulators=False):
            raise RuntimeError(f"Centrifuge cannot go on sharing a prefix in this step, as {reason} by now. {TURN_OFF}")
        if self._backward_passes:
            cache.clear_owed(split.paying)
        self._backward_passes, split.is_in_backward = self._backward_passes + 1, True
        cache.owing = (cache.owing | set(split.reading)) - set(split.paying)
        if choice.overridden:
            kept, slots = split.packing.take(choice.keep)[0], split.index(choice.keep.device).slots
            owed = cache.table(KEPT, kept.float()).owed
            assert owed is not None
            owed.index_add_(0, slots, (kept & (slots != 0)).float())

    def end(self, now: "Running") -> None:
        """Records the new cached nodes, after a pass that went through."""
        if self.split is not None and len(self._numbers) < len(now.surveys):
            self.refuse("the model leaves out some of its layers")
        self._compared, self._new_rows, self._output = {}, None, None
        if self.split is not None and self.rehearses:
            self.split, self.sharing.is_rehearsed = None, True
        if self.split is not None:
            if not self.cache.held:
                self.cache.state.switches.forget_changed()
            self.cache.turn = self.turn
            self.cache.held.update(dict.fromkeys(self.split.filling, self.again) if self.again else {})
