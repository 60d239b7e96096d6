"""Checks that a module treats each row alone outside attention, and so may run on packed rows.

A row's result must depend neither on its place nor on which other rows are there, and the module must keep no record
of its rows.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._runtime.sharding import local
from centrifuge._runtime.snapshot import ABSENT, Assignment, Snapshot
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, Unsupported, output_rows, rows_first
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.trials import Observer, has_fp8_classes, isolated, perturbed
from centrifuge._training.provenance import first_unknown

FAULTS = RuntimeError, ValueError, LookupError, TypeError, AttributeError, AssertionError
MIXES = "it mixes tokens outside attention, as a convolution or a recurrence does"
SHORT = 64  # rows
FP8_TOLERANCE = 0.5  # fp8 has three bits or fewer, and a tensor's scale depends on all of its rows
_FEW, _RECHECK_FACTOR = 7, 8

# Runs the module on the packed rows at an index [2, batch, seq], whose second half is for tables with no batch axis.
# Returns its input, and its results by token.
Trial = Callable[[Tensor], tuple[Tensor, list[Tensor]]]


class Fails(NotRowWise):
    """The module raised an error on other rows than the batch's."""


class NeedsEveryRow(Exception):
    """Why a module must get all of the batch's rows with their stock values, padding too."""


class KeepsStatistics(NeedsEveryRow, NeedsParts):
    def __init__(self) -> None:
        super().__init__("it keeps a record of its rows, such as the experts' loads")


@dataclass
class Findings:
    """What the probe has seen of a module that passes."""

    routes: bool = False  # it ranks or counts values, as a router does
    uses_fp8: bool = False
    counts_calls: bool = False  # so a call more or fewer may change its later results


class Schedule:
    """A check is due on calls 1, 8, 64..., as a module may change with training; and on new traits and lengths."""

    def __init__(self) -> None:
        self.longest, self.checked = 0, set[Hashable]()
        self._calls, self._next = 0, 1

    def is_due(self, traits: Hashable, length: int, is_a_call: bool = True) -> bool:
        self._calls += is_a_call
        return length > self.longest or traits not in self.checked or self._calls >= self._next

    def passed(self, traits: Hashable, length: int) -> None:
        self.longest = max(self.longest, length)
        self.checked.add(traits)
        while self._next <= self._calls:
            self._next *= _RECHECK_FACTOR


def tolerance(results: Sequence[Tensor], device: torch.device, floor: float) -> float:
    kind = device.type
    dtypes = {x.dtype for x in results if x.is_floating_point()}
    dtypes.add(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)
    floor = floor if kind == "cpu" else 4e-3  # a GPU may use TF32 at one size and not at another
    return max(floor, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


def _leaks(results: list[Tensor], x: Tensor, with_nan: bool) -> bool:
    """Whether gradient on half of the rows reaches the others. This is exact, however weak the mixing.

    NaN passes even through a gate that is zero for now.
    """
    outputs = [local(y) for y in results if y.requires_grad]
    if not outputs or not x.requires_grad:
        return False
    count, generator = x.shape[:2].numel(), torch.Generator().manual_seed(0)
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


def _with_tables(rows: Tensor) -> Tensor:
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


class _Probe:
    def __init__(self, trial: Trial, modules: list[nn.Module], device: torch.device) -> None:
        self.trial, self.modules, self.device = trial, modules, device
        self.findings = Findings(uses_fp8=has_fp8_classes(modules))
        self.keeps_statistics, self.bound = False, 0.0
        self._stored: list[Any] | None = None  # by the first call

    def call(self, index: Tensor) -> tuple[Tensor, list[Tensor]]:
        with isolated(self.device), Snapshot(self.modules) as before:
            with Observer(index.shape[1:]) as observer:
                x, results = self.trial(index)
            self._note_state(before)
        self.findings.routes |= observer.routes
        self.findings.uses_fp8 |= observer.uses_fp8
        self.bound = tolerance(results, self.device, 2e-5)
        return x, [output_rows(y, tuple(index.shape[1:])) for y in results]

    def _note_state(self, before: Snapshot) -> None:
        assignments = before.assignments()
        stored = [each.new for each in assignments]
        self._stored = stored if self._stored is None else self._stored
        self.keeps_statistics |= before.has_written() or not _is_equal(stored, self._stored)
        self.findings.counts_calls |= any(map(_is_counter, assignments))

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

    def agrees_on_a_subset(self, rows: Tensor, wanted: list[Tensor], size: int, seed: int) -> bool:
        """Whether `size` of the rows give their results again, as many copies in another order and shape.

        Both calls have as many rows, so their GEMMs round alike, and a router's near tie falls the same way.
        """
        count, generator = rows.numel(), torch.Generator().manual_seed(seed)
        chosen = torch.randperm(count, generator=generator, device="cpu")
        if not self.findings.uses_fp8:  # whose scales change with the subset
            chosen = chosen[torch.randint(size, (count,), generator=generator, device="cpu")]
        found = self.rows(_with_tables(rows).flatten(1)[:, None, chosen])
        return not self.unlike(found, _at(wanted, chosen)).any()

    def agrees_on_many_subsets(self) -> bool:
        """One subset may by chance have the largest value of all rows, or their median. One fault may be a near tie."""
        rows = torch.arange(SHORT, device="cpu").view(2, -1)
        wanted = self.rows(_with_tables(rows))
        return sum(not self.agrees_on_a_subset(rows, wanted, size, seed=size) for size in range(1, 13)) < 2

    def crowd_agrees(self, count: int, row: int) -> bool:
        """Whether copies of one row all give one result. They fill an expert as far as any batch of that size can."""
        found = self.rows(_with_tables(torch.full((1, count), row, device="cpu")))
        return not self.unlike(found, [x[:1] for x in found]).any()

    def depends_on_other_rows(self, count: int, row: int) -> bool:
        """Whether copies of a row give other results in the same places, among other rows than among themselves."""
        others = torch.randperm(count, generator=torch.Generator().manual_seed(row), device="cpu")
        rows = others.masked_fill(others < count // 8, row)
        crowd = _with_tables(torch.full((1, count), row, device="cpu"))
        mixed = torch.stack((rows[None], crowd[1]))
        places = (rows == row).nonzero()[:, 0]
        bound = FP8_TOLERANCE if self.findings.uses_fp8 else None
        return bool(self.unlike(_at(self.rows(mixed), places), _at(self.rows(crowd), places), bound).any())

    def refuse(self, count: int) -> None:
        """Raises for a module whose results have differed in a call on `count` rows, with no gradient across rows."""
        if self.keeps_statistics:
            raise KeepsStatistics
        if any(self.depends_on_other_rows(count, row) for row in range(8)):
            raise NeedsEveryRow("a token's result depends on the other tokens, as with experts that have a capacity")
        raise NotRowWise(f"other rows give other results: {MIXES}, or takes positions from its input's length")

    def check(self, length: int, crowd: int, with_gradient: bool) -> None:
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(length, generator=generator, device="cpu").view(2, -1)
        few = torch.arange(length, device="cpu").view(2, -1)[[0, 1, 0], :_FEW]  # places among those rows
        with torch.set_grad_enabled(with_gradient):
            x, results = self.call(_with_tables(rows.flatten()[few]))
            with isolated(self.device):
                if _leaks(results, x, with_nan=not self.findings.uses_fp8):
                    raise NotRowWise(MIXES)
        wanted = self.rows(_with_tables(rows))
        if not any(self.agrees_on_a_subset(rows, wanted, 2 * _FEW, seed) for seed in range(2)):
            self.refuse(length)
        if first_unknown(self.modules) is not None and not self.agrees_on_many_subsets():
            self.refuse(SHORT)
        # With another number of rows, GEMMs may round otherwise, and some rows may go to other experts.
        bound = FP8_TOLERANCE if self.findings.uses_fp8 else max(self.bound, 1e-4)
        if self.unlike(_by_row(results), _at(wanted, few.flatten()), bound).float().mean() > 0.75:
            self.refuse(length)
        if self.findings.routes and crowd and not any(self.crowd_agrees(crowd, row) for row in range(2)):
            self.refuse(crowd)
        if self.keeps_statistics:
            raise KeepsStatistics


def _by_row(results: list[Tensor]) -> list[Tensor]:
    return [local(y).detach().reshape(y.shape[:2].numel(), -1) for y in results]


def _at(results: list[Tensor], places: Tensor) -> list[Tensor]:
    return [y[places.to(y.device)] for y in results]


def check(
    trial: Trial, modules: list[nn.Module], device: torch.device, length: int, crowd: int, with_gradient: bool
) -> Findings:
    """Raises unless the module treats `length` rows alone; and, if it routes them, a `crowd` of equal ones."""
    probe = _Probe(trial, modules, device)
    try:
        with perturbed(modules):
            probe.check(length, crowd, with_gradient)
    except (torch.OutOfMemoryError, Unsupported):
        raise
    except FAULTS as error:
        raise Fails(f"it fails when given only some of its rows ({error})") from error
    return probe.findings


@torch.no_grad()
def check_causal(
    layer: Callable[[Tensor], Tensor], modules: list[nn.Module], hidden: Tensor, axis: int, layout: Layout
) -> None:
    """For a layer that mixes tokens by its own means: the first half of a sequence must depend on no other row.

    The others are replaced by copies of one row, which would fill an expert that has a capacity.
    """
    x, mask = rows_first(hidden, axis), layout.visibility.key_mask
    kind = x.device.type
    eps = max(torch.finfo(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype).eps, 1e-6)
    bound = FP8_TOLERANCE if has_fp8_classes(modules) else max(4 * eps, 1e-4)

    def result_of(rows: Tensor) -> Tensor:
        with isolated(x.device), Snapshot(modules) as before:
            out = layer(rows.movedim((0, 1), (axis, axis + 1)))
            if before.has_written():
                raise KeepsStatistics
        return output_rows(rows_first(out, axis), layout.shape)

    with perturbed(modules):
        whole = result_of(x.clone())
        for sequence in {0, len(x) - 1}:
            real = x.new_ones(x.shape[1], dtype=torch.bool) if mask is None else mask[sequence].to(x.device)
            early = real.cumsum(0) <= real.sum() // 2
            changed = x[sequence, real.long().argmax()].expand_as(x).clone()
            changed[sequence, early] = x[sequence, early]
            want, got, given = (each[sequence, early & real].float() for each in (whole, result_of(changed), x))
            branch = want - given if want.shape == given.shape else want  # the residual stream would hide it
            if (got - want).norm() > bound * branch.norm() + eps * want.norm():
                raise NotRowWise(
                    "it lets a token see later ones, or other sequences, outside transformers' AttentionInterface"
                )
