"""The cache of plans. Each is built in the first forward pass with its script, and checked against the replay."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from centrifuge._runtime.inputs import without_autocast
from centrifuge._training.filtering.replay.call import Call
from centrifuge._training.filtering.replay.guard import some_rows
from centrifuge._training.filtering.replay.plan.plan import Plan
from centrifuge._training.filtering.replay.plan.program import NoPlan, Program, generalize
from centrifuge._training.filtering.replay.plan.trace import trace
from centrifuge._training.filtering.replay.recorder import Recorder
from centrifuge._training.ops.rows import Rows
from centrifuge._training.packing.arguments import output_rows
from centrifuge._training.packing.probe import tolerance

_TRACED, _CHECKED = (11, 13), 19  # rows. These are primes, which other sizes seldom are
LEAST_TOKENS = _CHECKED + 1
_MOST_ENTRIES = 256


class WrongPlan(Exception):
    """A plan does not give the replay's gradients."""


@dataclass
class Run:
    """A layer's dense pass that has just ended."""

    call: Call
    inputs: list[Tensor]
    outputs: list[Tensor]
    tape: Recorder
    backend: str
    recompute: bool
    rows_ahead: bool
    is_guarded: bool = False


def _arguments(call: Call, rows: Rows, *others: Sequence[Any]) -> list[Any]:
    return [rows, rows.index, *call.parameters, *call.buffers, *itertools.chain(*others)]


class CheckedPlan(NamedTuple):
    plan: Plan
    seeds: dict[int, tuple[torch.Size, torch.dtype]]  # a row of each output that takes a gradient

    def __call__(
        self, call: Call, rows: Rows, inputs: list[Tensor], seeds: dict[int, Tensor], *saved: Sequence[Any]
    ) -> list[Tensor]:
        """The gradients that `Call.gradients` gives. `saved` is each record's attention, and then all their tensors."""
        every = [
            seeds[i] if i in seeds else rows.index.new_zeros(rows.count, *shape, dtype=dtype)
            for i, (shape, dtype) in self.seeds.items()
        ]
        with without_autocast(rows.index.device):
            return self.plan.run(_arguments(call, rows, inputs, every, *saved))


@dataclass
class CacheEntry:
    """What holds for all calls with one script."""

    trained: list[int]  # the parameters that it reaches, by number
    plans: dict[Hashable, CheckedPlan | str] = field(default_factory=dict)  # by what is saved; or why there is none


# A number in a script may only look like the batch's size. That is harmless in one layer, whose numbers stay as they
# are. So a layer keeps its entries for all sizes, and takes another's only for the size at which that was made.
known: dict[Hashable, CacheEntry] = {}  # by script and size. None holds a tensor
_taken = WeakKeyDictionary[object, dict[Hashable, CacheEntry]]()  # by layer and script


def _put(entries: dict[Hashable, CacheEntry], key: Hashable, entry: CacheEntry) -> CacheEntry:
    if len(entries) >= _MOST_ENTRIES:
        entries.clear()
    return entries.setdefault(key, entry)


def lookup(layer: object, script: Hashable, shape: tuple[int, ...]) -> CacheEntry | None:
    own = _taken.setdefault(layer, {})
    if (entry := own.get(script)) is None and (entry := known.get((script, shape))):
        _put(own, script, entry)
    return entry


def store(layer: object, script: Hashable, shape: tuple[int, ...], entry: CacheEntry) -> CacheEntry:
    return _put(_taken.setdefault(layer, {}), script, _put(known, (script, shape), entry))


class _TrialBackward:
    """A backward on a few rows, with random gradients."""

    def __init__(self, run: Run, count: int) -> None:
        call, device = run.call, run.inputs[0].device
        self.call, self.rows = call, some_rows(call.shape, count, device, run.backend)
        generator = torch.Generator(device).manual_seed(0)
        self.seeds = {
            i: torch.randn(count, *output_rows(y, call.shape).shape[2:], generator=generator, device=device).to(y.dtype)
            for i, y in enumerate(run.outputs)
            if y.requires_grad
        }
        self.inputs = call.leaves(run.inputs, [x.requires_grad for x in run.inputs])
        records = run.tape.trimmed(-1, run.recompute, self.rows if run.rows_ahead else None)
        self.records = {key: r._replace(tensors=tuple(map(Tensor.detach, r.tensors))) for key, r in records.items()}
        each = self.records.values()
        saved = [r.attention for r in each], [x for r in each for x in r.tensors + r.kept]
        self.arguments = _arguments(call, self.rows, self.inputs, list(self.seeds.values()), *saved)
        self.dense = [x for x, axis in zip(self.inputs, call.axes, strict=True) if axis is not None]
        self.dense += [x for r in each if not r.unread for x in r.tensors]

    def replay(self, rows: Rows) -> Sequence[Tensor]:
        return self.call.gradients(self.inputs, self.records, rows, self.seeds)

    def traced(self) -> Program:
        return trace(self.replay, self.arguments, self.dense)


def _check(got: Sequence[Tensor], want: Sequence[Tensor], bound: float) -> None:
    """A gradient that is near zero, as that of a key's bias, is judged against the largest."""
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in want]:
        raise WrongPlan("its gradients have other shapes than the replay's")
    norm = torch.linalg.vector_norm
    pairs = zip(got, want, strict=True)
    errors, sizes = torch.stack(
        [torch.stack((norm(x - y, dtype=_wide(x)), norm(y, dtype=_wide(y)))).double() for x, y in pairs], 1
    )
    if not sizes.isfinite().all():
        raise FloatingPointError
    if not (errors <= bound * (sizes + sizes.max() / 100)).all():
        raise WrongPlan("its gradients are not the replay's")


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def build(run: Run) -> CheckedPlan | str:
    """The plan, or why there is none. Raises `FloatingPointError` if this batch's values are too large to check it."""
    device = run.inputs[0].device
    bound = tolerance(run.outputs, device, 1e-4)  # under the layer's autocast
    with (
        torch.no_grad(),
        without_autocast(device),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # hides it from outer hooks
    ):
        try:
            program = generalize(
                _TrialBackward(run, _TRACED[0]).traced(), _TrialBackward(run, _TRACED[1]).traced(), _TRACED
            )
        except NoPlan as reason:
            return str(reason)
        last = _TrialBackward(run, _CHECKED)
        want = last.replay(last.rows)
        try:
            plan = Plan(program, run.backend)
            got = plan.run(last.arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler's, say. The replay needs none of this
            raise WrongPlan(f"it failed with {error!r}") from error
        _check(got, want, max(bound, tolerance(want, device, 1e-4)))
    return CheckedPlan(plan, {i: (x.shape[1:], x.dtype) for i, x in last.seeds.items()})
