"""Checks that a module treats each row alone outside attention, and so may run on packed rows.

A row's result must depend neither on its place nor on which other rows are there, and the module must keep no record
of its rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.rollback import ABSENT, Assignment, Rollback
from centrifuge._runtime.sharding import local
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, Unsupported, output_rows
from centrifuge._training.probe.conditions import (
    FP8_TOLERANCE,
    Observer,
    has_fp8_classes,
    isolated,
    perturbed,
    tolerance,
)
from centrifuge._training.probe.facts import Behaviour
from centrifuge._training.probe.order import Operand, follow_the_tokens
from centrifuge._training.provenance import first_unknown

FAULTS = RuntimeError, ValueError, LookupError, TypeError, AttributeError, AssertionError
MIXES = "it mixes tokens outside attention, as a convolution or a recurrence does"
FEWEST_ROWS = 64
_FEW = 7
_MOVED = 0.1  # the relative error of a row, above which it is another token's


class TrialResult(NamedTuple):
    input: Tensor
    results: list[Tensor]
    attention_inputs: list[Tensor]  # the queries, keys and values of each attention, by token
    operands: list[Operand]


class Reference(NamedTuple):
    """A trial that others are compared with."""

    rows: Tensor
    results: list[Tensor]
    operands: list[Operand]


# Runs the module on the rows at an index [2, batch, seq], whose second half is for tables with no batch axis.
Trial = Callable[[Tensor], TrialResult]


class Fails(NotRowWise):
    """The module raised an error on other rows than the batch's."""


class NeedsEveryRow(Exception):
    """Why a module must get all of the batch's rows with their stock values, padding too."""


class KeepsStatistics(NeedsEveryRow, NeedsParts):
    def __init__(self) -> None:
        super().__init__("it keeps a record of its tokens, such as the experts' loads")


def _leaks(results: list[Tensor], x: Tensor, with_nan: bool) -> bool:
    """Whether gradient on half of the rows reaches the others. This is exact, however weak the mixing.

    NaN passes even through a gate that is zero for now.
    """
    outputs = [local(y) for y in results if y.requires_grad]
    if not outputs or not x.requires_grad:
        return False
    count = x.shape[:2].numel()
    generator = torch.Generator().manual_seed(0)
    quiet = torch.randperm(count, generator=generator, device="cpu") < count // 2

    def gradient_of_quiet_rows(factor: float) -> Tensor:
        seeds = []
        for y in outputs:
            seed = factor * torch.randn(y.shape, generator=generator, device="cpu").view(count, -1)
            seeds.append(seed.masked_fill(quiet[:, None], 0).to(y).view(y.shape))
        with torch.autograd.set_detect_anomaly(False):
            (gradient,) = torch.autograd.grad(outputs, [x], seeds, retain_graph=True, materialize_grads=True)
        return local(gradient).reshape(count, -1)[quiet.to(x.device)]

    if with_nan:
        found = gradient_of_quiet_rows(torch.nan)
        if not (found != 0).any():
            return False
        if not gradient_of_quiet_rows(0).isnan().any():  # or the NaN is the module's own
            return True
    return bool((gradient_of_quiet_rows(1).abs() > 0).any())


def with_tables(rows: Tensor) -> Tensor:
    """The index of a `Trial`, for rows [batch, seq]."""
    return torch.stack((rows, rows[:1].expand_as(rows)))


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and torch.equal(local(a), local(b))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_equal, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return _is_equal(list(a.items()), list(b.items()))
    return a == b if isinstance(a, int | float | str) else type(a) is type(b)


def _is_counter(assignment: Assignment) -> bool:
    """Setting something up at the first call, or raising a flag, is not counting."""
    old, new = assignment
    was_set = old is not ABSENT and isinstance(old, int | float | Tensor) and not isinstance(old, bool)
    return was_set and not _is_equal(old, new)


def _by_row(results: list[Tensor]) -> list[Tensor]:
    return [local(y).detach().reshape(y.shape[:2].numel(), -1) for y in results]


def _at(results: list[Tensor], places: Tensor) -> list[Tensor]:
    return [y[places.to(y.device)] for y in results]


class _Checker:
    def __init__(self, trial: Trial, modules: list[nn.Module], device: torch.device) -> None:
        self.trial = trial
        self.modules = modules
        self.device = device
        self.behaviour = Behaviour(uses_fp8=has_fp8_classes(modules))
        self.keeps_statistics = False
        self.bound = 0.0  # on the relative error of a row, from rounding
        self._stored: list[Any] | None = None  # what the first call assigned
        self._operands: list[Operand] = []  # of the last call

    def call(self, index: Tensor) -> tuple[Tensor, list[Tensor]]:
        """One trial's input, and all that it computed for each token."""
        shape = index.shape[1:]
        with isolated(self.device), Rollback(self.modules) as before:
            random_state = RandomState.of(self.device)
            with Observer(shape, self.device) as observer:
                x, results, attention_inputs, self._operands = self.trial(index)
            if random_state.has_moved():
                observer.seen.add("has_unknown_noise")
            observer.seen.update(self._changes_of_state(before))
        seen: dict[str, Any] = dict.fromkeys(observer.seen, True)
        self.behaviour = self.behaviour._replace(attentions=len(attention_inputs) // 3, results=len(results), **seen)
        by_token = [*results, *attention_inputs]
        self.bound = tolerance(by_token, self.device, 2e-5)
        return x, [output_rows(y, tuple(shape)) for y in by_token]

    def _changes_of_state(self, before: Rollback) -> list[str]:
        """Names of `Behaviour`'s fields."""
        assignments = before.assignments()
        stored = [each.new for each in assignments]
        if self._stored is None:
            self._stored = stored
        self.keeps_statistics |= before.has_written() or not _is_equal(stored, self._stored)
        if any(map(_is_counter, assignments)):
            return ["writes_attributes", "counts_calls"]
        return ["writes_attributes"] if assignments else []

    @torch.no_grad()
    def rows(self, index: Tensor) -> list[Tensor]:
        """Each result as [rows, width]."""
        return _by_row(self.call(index)[1])

    def unlike(self, found: list[Tensor], wanted: list[Tensor], bound: float | None = None) -> Tensor:
        """Whether each row differs in any result."""
        faults = []
        for got, want in zip(found, wanted, strict=True):
            error = (got.float() - want.float()).norm(dim=1)
            faults.append((error > (bound or self.bound) * want.float().norm(dim=1)).to(self.device))
        return torch.stack(faults).any(0)

    def reference(self, rows: Tensor) -> Reference:
        results = self.rows(with_tables(rows))
        return Reference(rows, results, self._operands)

    def _taken_by_place(self, operands: list[Operand]) -> list[Tensor]:
        """A tape follows routed rows only where it sees all ops."""
        return [x.rows for x in operands if self.behaviour.is_repeatable or not x.is_routed]

    def agrees_on_a_subset(self, whole: Reference, size: int, seed: int) -> bool:
        """Whether `size` of the rows give their results again, as many copies in another order and shape.

        Both calls have as many rows, so their GEMMs round alike, and a router's near tie falls the same way.
        """
        count = whole.rows.numel()
        generator = torch.Generator().manual_seed(seed)
        chosen = torch.randperm(count, generator=generator, device="cpu")
        if not self.behaviour.uses_fp8:  # whose scales change with the subset
            chosen = chosen[torch.randint(size, (count,), generator=generator, device="cpu")]
        found = self.rows(with_tables(whole.rows).flatten(1)[:, None, chosen])
        if self.unlike(found, _at(whole.results, chosen)).any():
            return False
        before, after = map(self._taken_by_place, (whole.operands, self._operands))
        if not follow_the_tokens(before, after, chosen, max(self.bound, _MOVED)):
            self.behaviour = self.behaviour._replace(moves_rows=True)
        return True

    def agrees_on_many_subsets(self) -> bool:
        """One subset may by chance have the largest value of all rows, or their median. One fault may be a near tie."""
        whole = self.reference(torch.arange(FEWEST_ROWS, device="cpu").view(2, -1))
        return sum(not self.agrees_on_a_subset(whole, size, seed=size) for size in range(1, 13)) < 2

    def crowd_agrees(self, count: int, row: int) -> bool:
        """Whether copies of one row all give one result. They fill an expert as far as any batch of that size can."""
        found = self.rows(with_tables(torch.full((1, count), row, device="cpu")))
        return not self.unlike(found, [x[:1] for x in found]).any()

    def depends_on_other_rows(self, count: int, row: int) -> bool:
        """Whether copies of a row give other results in the same places, among other rows than among themselves."""
        others = torch.randperm(count, generator=torch.Generator().manual_seed(row), device="cpu")
        rows = others.masked_fill(others < count // 8, row)
        crowd = with_tables(torch.full((1, count), row, device="cpu"))
        mixed = torch.stack((rows[None], crowd[1]))
        places = (rows == row).nonzero()[:, 0]
        bound = FP8_TOLERANCE if self.behaviour.uses_fp8 else None
        return bool(self.unlike(_at(self.rows(mixed), places), _at(self.rows(crowd), places), bound).any())

    def refuse(self, count: int) -> None:
        """Raises for a module whose results have differed in a call on `count` rows, with no gradient across rows."""
        if self.keeps_statistics:
            raise KeepsStatistics
        if any(self.depends_on_other_rows(count, row) for row in range(8)):
            raise NeedsEveryRow("a token's result depends on the other tokens, as with experts that have a capacity")
        raise NotRowWise(f"a token's result depends on its place: {MIXES}, or takes positions from its input's length")

    def check(self, count: int, with_gradient: bool, must_attend: bool) -> None:
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(count, generator=generator, device="cpu").view(2, -1)
        few = torch.arange(count, device="cpu").view(2, -1)[[0, 1, 0], :_FEW]  # places among those rows
        with torch.set_grad_enabled(with_gradient):
            x, results = self.call(with_tables(rows.flatten()[few]))
            if must_attend and not self.behaviour.attentions:
                raise NotRowWise("it does not call attention")
            with isolated(self.device):
                if _leaks(results, x, with_nan=not self.behaviour.uses_fp8):
                    raise NotRowWise(MIXES)
        whole = self.reference(rows)
        if not any(self.agrees_on_a_subset(whole, 2 * _FEW, seed) for seed in range(2)):
            self.refuse(count)
        if first_unknown(self.modules) is not None and not self.agrees_on_many_subsets():
            self.refuse(FEWEST_ROWS)
        # With another number of rows, GEMMs may round otherwise, and some rows may go to other experts.
        bound = FP8_TOLERANCE if self.behaviour.uses_fp8 else max(self.bound, 1e-4)
        if self.unlike(_by_row(results), _at(whole.results, few.flatten()), bound).float().mean() > 0.75:
            self.refuse(count)
        if self.behaviour.routes and not any(self.crowd_agrees(count, row) for row in range(2)):
            self.refuse(count)
        if self.keeps_statistics:
            raise KeepsStatistics


def check_rows(
    trial: Trial, modules: list[nn.Module], device: torch.device, count: int, with_gradient: bool, must_attend: bool
) -> Behaviour:
    """Raises unless the module, which is the first of `modules`, treats up to `count` rows alone."""
    checker = _Checker(trial, modules, device)
    try:
        with perturbed(modules):
            checker.check(count, with_gradient, must_attend)
    except (torch.OutOfMemoryError, Unsupported):
        raise
    except FAULTS as error:
        raise Fails(f"it fails when given only some of its tokens ({error})") from error
    return checker.behaviour
