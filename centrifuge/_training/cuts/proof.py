"""Proves that a model goes on from its cache as if it had read the whole sequence, in the backward too.

A trial batch runs whole, and then in segments. Each layer's rows are compared, and the next layer goes on with those of
the whole pass, so that rounding does not add up. `wiring` checks the gradient. Nothing here leaves a trace.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from transformers import Cache

from centrifuge._runtime import private
from centrifuge._runtime.rollback import Rollback
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.cuts import outputs, wiring
from centrifuge._training.cuts.calls import CachedCall
from centrifuge._training.cuts.inputs import CannotCut, Inputs
from centrifuge._training.cuts.schedule import Segment
from centrifuge._training.cuts.trial import Form, Trial, trial_of
from centrifuge._training.layers import parallelism, states
from centrifuge._training.layers.states import WorkingCache
from centrifuge._training.layers.survey import Structure
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.packing.arguments import Arguments, first_tensor, mapped, rows_first, tensors_in
from centrifuge._training.probe.conditions import FP8_TOLERANCE, isolated, perturbed, tolerance
from centrifuge._training.probe.facts import Facts
from centrifuge._training.probe.row_checks import FAULTS
from centrifuge._training.provenance import first_unknown

_POSITION_TABLES = "position_embeddings"


class Proof(NamedTuple):
    failure: str | None = None
    cache_keyword: str = ""  # under which the backbone takes its cache
    counts_positions: bool = True  # or else the model counts them itself, where the caller gives none


class _Layer(NamedTuple):
    """One layer's call on the whole batch. Each tensor is [places, ...]."""

    input: Tensor
    output: Tensor
    tables: list[Tensor]  # of positions


def _by_place(x: Tensor, batch_axis: int = 0) -> Tensor:
    return rows_first(x, batch_axis).flatten(0, 1)


def _tables(arguments: Arguments, shape: torch.Size) -> list[Tensor]:
    found = [x for x in tensors_in(arguments[1].get(_POSITION_TABLES)) if x.dim() == 3 and x.shape[1] == shape[1]]
    return [_by_place(x.expand(shape[0], -1, -1)) for x in found]


class _Prover:
    """Goes through every call whatever it finds, as other ranks may wait for those."""

    def __init__(self, structure: Structure, facts: Facts, trial: Trial, form: Form, trains: bool) -> None:
        self.structure = structure
        self.facts = facts
        self.trial = trial
        self.form = form
        self.trains = trains
        self.failure: str | None = None
        self.whole: list[_Layer] = []
        self.compares_padding = form.reads_padding
        self._is_exact = True  # in fp32, where a router's near tie hardly ever falls the other way
        self._is_known = first_unknown(structure.modules) is None
        self._without_source: set[states.Path] = set()
        self._cuts_failed: dict[str, int] = {}  # after how many cuts the first row has differed, by what was compared

    def fail(self, cause: str | None) -> None:
        self.failure = self.failure or cause

    @contextmanager
    def in_layer(self, unit: Unit) -> Iterator[None]:
        with parallelism.whole_weights(unit.with_wrappers, reshards=True), perturbed(unit.modules):
            yield

    def check_whole(self, unit: Unit, arguments: Arguments, batch_axis: int) -> None:
        """Packed documents must not see each other. Left padding must be right too, if real tokens see it."""
        inputs = self.trial.inputs
        device = first_tensor(arguments).device

        def is_read(places: numpy.ndarray) -> bool:
            rows = torch.from_numpy(places).view(inputs.shape).to(device)
            return wiring.reads_rows(unit.module.forward, arguments, rows, batch_axis)

        if self.form.has_documents and is_read(numpy.arange(len(inputs.ids)) < inputs.sequences[1].start):
            self.fail(f"{unit.name} lets a packed document see the one before it")
        if self.form.has_left_padding and not self.compares_padding:
            self.compares_padding = is_read(~inputs.real)

    def check_flow(self, flow: wiring.Flow) -> None:
        """A state is written in one call, and read in the next."""
        self._without_source |= flow.without_source
        for path in flow.cut_off:
            self.fail(f"no gradient flows to {states.name_of(path)} in the model's cache")
        for path in self._without_source:
            if path in flow.with_gradient or wiring.must_learn(path):
                self.fail(f"no gradient flows back from {states.name_of(path)} in the model's cache")

    def places(self, segment: Segment) -> Tensor:
        """[rows, width], in the whole batch."""
        own = [self.trial.inputs.sequences[numbers[0]] for numbers in segment.rows]
        return torch.from_numpy(numpy.stack([each.places(segment.stop)[segment.start :] for each in own]))

    def is_compared(self, places: Tensor) -> Tensor:
        return torch.from_numpy(self.trial.inputs.real)[places] | self.compares_padding

    def _differs(self, found: Tensor, wanted: Tensor, residual: Tensor | None) -> Tensor:
        """For each row. The error is measured against what a layer adds, as the residual stream would hide it."""
        bound = FP8_TOLERANCE if self.facts.uses_fp8 else 2 * tolerance([found], found.device, 1e-4)
        self._is_exact &= bound < 1e-3
        rounding = 2 * torch.finfo(found.dtype).eps
        added = wanted if residual is None or residual.shape != wanted.shape else wanted - residual
        error, size, added = (x.flatten(1).float().norm(dim=1) for x in (found - wanted, wanted, added))
        return ~(error <= bound * added + rounding * size).cpu()

    def compare(
        self, what: str, segment: Segment, found: Tensor, whole: Tensor, residual: Tensor | None = None
    ) -> None:
        """In 16 bits a few rows may go to other experts, so there it takes many rows, or the first after each cut."""
        places = self.places(segment)
        index = places.flatten().to(whole.device)
        differs = self._differs(found, whole[index], None if residual is None else residual[index]).view(places.shape)
        differs &= self.is_compared(places)
        real = torch.from_numpy(self.trial.inputs.real)[places]
        if segment.parent is not None and differs[:, 0].all():
            self._cuts_failed[what] = self._cuts_failed.get(what, 0) + 1
        are_many = any(4 * differs[rows].sum() > rows.sum() for rows in (real, ~real))
        at_each_cut = self._cuts_failed.get(what) == 2 and not self._is_known
        if are_many or at_each_cut or (self._is_exact and differs.sum() > 1):
            self.fail(f"{what} differs when the model goes on from its cache")


class _WholeCall(CachedCall):
    def __init__(self, prover: _Prover) -> None:
        super().__init__(prover.structure, {})
        self.prover = prover

    def run_layer(self, unit: Unit, arguments: Arguments, working: WorkingCache | None) -> Any:
        prover = self.prover
        axis = prover.facts.batch_axes.get(unit, 0)
        hidden = first_tensor(arguments).clone()
        with prover.in_layer(unit):
            prover.check_whole(unit, arguments, axis)
            result = unit.module.forward(*arguments[0], **arguments[1])
        output = _by_place(tensors_in(result)[0], axis).clone()
        prover.whole.append(_Layer(_by_place(hidden, axis), output, _tables(arguments, hidden.shape[axis:])))
        return result


class _SegmentCall(CachedCall):
    def __init__(self, prover: _Prover, segment: Segment) -> None:
        super().__init__(prover.structure, {})
        self.prover = prover
        self.segment = segment
        self.written: set[states.Path] = set()  # by the layers
        self._layers_run = 0

    def _check_wiring(self, unit: Unit, arguments: Arguments, working: WorkingCache) -> Tensor | None:
        """Returns the layer's output under autograd, where it may take other kernels."""
        try:
            flow = wiring.flow_through(unit.module.forward, arguments, working.snapshot())
        except torch.OutOfMemoryError:
            raise
        except FAULTS as error:
            self.prover.fail(f"{unit.name} has no backward through the model's cache ({error})")
            return None
        self.prover.check_flow(flow)
        return flow.output

    def run_layer(self, unit: Unit, arguments: Arguments, working: WorkingCache | None) -> Any:
        prover = self.prover
        whole = prover.whole[self._layers_run]
        self._layers_run += 1
        axis = prover.facts.batch_axes.get(unit, 0)
        hidden = first_tensor(arguments)
        prover.compare(f"the input of {unit.name}", self.segment, _by_place(hidden, axis), whole.input)
        for found, wanted in zip(_tables(arguments, hidden.shape[axis:]), whole.tables, strict=True):
            prover.compare("a table of positions", self.segment, found, wanted)
        with_graph = None
        with prover.in_layer(unit):
            if working is not None and prover.trains and prover.failure is None:
                with_graph = self._check_wiring(unit, arguments, working)
            before = self._states(working)
            result = unit.module.forward(*arguments[0], **arguments[1])
        self.written |= {path for path, mark in self._states(working).items() if before.get(path) != mark}
        output = tensors_in(result)[0]
        found = _by_place(output if with_graph is None else with_graph, axis)
        prover.compare(f"the output of {unit.name}", self.segment, found, whole.output, whole.input)
        return mapped(result, lambda x: self._from_whole(output, whole.output, axis) if x is output else x)

    @staticmethod
    def _states(working: WorkingCache | None) -> dict[states.Path, tuple[int, int]]:
        found = {} if working is None else states.tensors(working.cache)
        return {path: (id(x), private.version_of(x)) for path, x in found.items()}

    def _from_whole(self, output: Tensor, whole: Tensor, batch_axis: int) -> Tensor:
        places = self.prover.places(self.segment)
        rows = self.prover.is_compared(places).to(output.device)
        output = output.clone()
        rows_first(output, batch_axis)[rows] = whole[places.to(output.device)[rows]]
        return output


def _cache_keyword(output: Any, cache: Cache | None) -> str:
    """A model returns its cache under the name by which it takes one."""
    found = [name for name, x in output.items() if x is cache] if cache is not None else []
    if not found:
        raise CannotCut("the model has no cache of transformers' Cache class")
    return found[0]


def _run(prover: _Prover, backbone: Code, counts_positions: bool) -> Proof:
    inputs = prover.trial.inputs
    whole = _WholeCall(prover).run(backbone, inputs.given | {"use_cache": False}).output
    outputs.check_fields(whole)
    keyword = ""
    cache = None
    for segment in prover.trial.segments:
        kwargs = inputs.for_segment(segment, counts_positions) | {"use_cache": True}
        if segment.parent is not None:
            kwargs[keyword] = states.with_rows(cache, segment.parent_rows(), len(segment.parent.rows))
        call = _SegmentCall(prover, segment)
        output, cache = call.run(backbone, kwargs)
        keyword = _cache_keyword(output, cache)
        prover.compare("the output", segment, _by_place(output[0]), _by_place(whole[0]))
        for path, x in states.tensors(cache).items():
            if x.is_floating_point() and x.numel() and path not in call.written and prover.trains:
                prover.fail(f"{states.name_of(path)} in the model's cache comes from no layer")
    return Proof(prover.failure, keyword, counts_positions)


def prove(
    structure: Structure, facts: Facts, backbone: Code, inputs: Inputs, form: Form, counts_positions: bool
) -> Proof:
    """A pass with no gradient needs only the values to be right."""
    trains = torch.is_grad_enabled()
    try:
        with (
            torch.no_grad(),
            isolated(inputs.device),
            all_swapped((*setting, 0.0) for setting in structure.noise if setting.is_on),
            Rollback(structure.modules),
        ):
            return _run(_Prover(structure, facts, trial_of(inputs), form, trains), backbone, counts_positions)
    except torch.OutOfMemoryError:
        raise
    except CannotCut as reason:
        return Proof(str(reason))
    except FAULTS as error:
        return Proof(f"the model cannot go on from its cache with several tokens ({error})")
