"""When a model is probed, and the facts that are kept in between.

A probe is due when the model or the form of its call is new, and when a batch is larger than any before. As a model
may change with training, one that trains is also probed at passes 8, 64, 512 and so on.
"""

import sys
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._training.layers import parallelism
from centrifuge._training.layers.attention import OwnAttention, Route
from centrifuge._training.layers.survey import Structure, Survey
from centrifuge._training.layers.unit import Code, has_convolution
from centrifuge._training.packing.request import Request
from centrifuge._training.probe.facts import Facts
from centrifuge._training.probe.probe_pass import ProbePass
from centrifuge._training.probe.row_checks import FAULTS, FEWEST_ROWS
from centrifuge._training.probe.shifts import masks_only_in_a_batch, shiftable_length

_RECHECK_FACTOR = 8
_MOST_ROWS = 2**15  # of a trial, unless one sequence or an earlier pass has had more
_MOST_KEPT = 32  # sets of facts
_NO_INTERFACE = "it mixes tokens by other means than transformers' AttentionInterface"


class _Known(NamedTuple):
    facts: Facts
    rows: int  # up to which they hold


def _form_of(x: object) -> object:
    if isinstance(x, Tensor):
        return x.dim()
    return x if isinstance(x, bool) else type(x)


def _traits(survey: Survey, request: Request) -> Hashable:
    """All that the facts depend on, within one structure. A change in any of it calls for a probe."""
    modules = survey.structure.modules[1:]
    tables = [module.__dict__ for module in modules]
    batch, seq = request.shape or (0, 0)
    return (
        tuple([(x.get("training"), id(x.get("forward")), x.get("is_causal")) for x in tables]),
        frozenset((kind, getattr(kind, "forward", None)) for kind in set(map(type, modules))),
        tuple([setting.is_on for setting in survey.structure.noise]),
        survey.hooked,
        torch.is_grad_enabled(),  # a reference pass may run with the adapters off
        tuple((name, _form_of(x)) for name, x in request.named_arguments().items() if x is not None),
        batch > 1,
        seq > 15,  # below that, the check of a mixer's causality is weak
    )


def may_use_interface(modules: list[nn.Module]) -> bool:
    """Whether the Python module of any of their classes has imported transformers' table of attentions."""
    homes = {base.__module__ for kind in set(map(type, modules)) for base in kind.__mro__}
    return any("ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[home]) for home in homes if home in sys.modules)


def probe(survey: Survey, request: Request, backbone: Code, device: torch.device, rows: int) -> Facts:
    """Probes with our attention. If the model cannot take that, probes with the model's own."""
    structure = survey.structure
    is_plain = structure.config is None
    why_own = _NO_INTERFACE
    if not is_plain and may_use_interface([module for unit in structure.layers for module in unit.modules]):
        with_ours = ProbePass(survey, request, Route.INTERFACE, rows)
        try:
            facts = with_ours.run(backbone, device)
            if with_ours.attention_calls or facts.refuses_all:
                mixes = facts.mixes or any(has_convolution(unit.modules) for unit in structure.layers)
                if mixes and masks_only_in_a_batch(structure, backbone, device):
                    return replace(facts, masks_only_in_a_batch=True)
                length = shiftable_length(structure, backbone, device, mixes)  # on every rank, as it calls the layers
                return replace(facts, shiftable_length=0 if survey.hooked else length)  # a hook may read positions
        except torch.OutOfMemoryError:
            raise
        except OwnAttention as reason:
            why_own = str(reason)
        except FAULTS as error:
            why_own = f"it fails with Centrifuge's attention ({error})"
        if with_ours.facts.refuses_all:
            return with_ours.facts
    last = ProbePass(survey, request, Route.SDPA if is_plain else Route.NONE, rows)
    try:
        return replace(last.run(backbone, device), why_own_attention=None if is_plain else why_own)
    except torch.OutOfMemoryError:
        raise
    except FAULTS as error:  # mostly of a wrong input, at which the stock model will then raise too
        refusal = last.facts.refusal or f"Centrifuge could not probe {structure.name} without its hooks ({error})."
        return Facts(refusal=refusal, filter_error=last.facts.filter_error or error)


class Prober:
    def __init__(self) -> None:
        self.latest = Facts()
        self._structure: Structure | None = None
        self._known: dict[Hashable, _Known] = {}  # by traits
        self._traits: Hashable = None  # of the latest pass
        self._proofs: dict[Hashable, dict[Hashable, Any]] = {}  # by traits
        self._passes = 0
        self._next_recheck = _RECHECK_FACTOR
        self._most_packed = 0

    def all_facts(self) -> list[Facts]:
        return [known.facts for known in self._known.values()]

    def forget(self) -> None:
        """Has the next pass probed anew."""
        self._known.clear()
        self._proofs.clear()

    def proofs(self) -> dict[Hashable, Any]:
        """Where trials that only some passes need keep their results, for passes like the latest."""
        return self._proofs.setdefault(self._traits, {})

    def note_packed(self, count: int) -> None:
        self._most_packed = max(self._most_packed, count)

    def _rows_needed(self, request: Request) -> int:
        """Enough for every position that a row has, in the batch or among the packed rows."""
        batch, seq = request.shape or (1, 1)
        rows = max(seq, min(batch * seq, _MOST_ROWS), self._most_packed)
        return -(-rows // FEWEST_ROWS) * FEWEST_ROWS

    def _rows_due(self, known: _Known | None, request: Request) -> int:
        """The rows on which to probe now, or 0."""
        needed = self._rows_needed(request)
        if known is None:
            return needed
        if needed > known.rows:
            return max(needed, min(2 * known.rows, _MOST_ROWS))  # so that growing batches need few probes
        is_recheck_due = self._passes >= self._next_recheck and torch.is_grad_enabled()
        return FEWEST_ROWS if is_recheck_due else 0

    def facts(self, survey: Survey, request: Request, backbone: Code, device: torch.device) -> Facts:
        """The facts for this pass. Ranks that share a model's weights must all call it, and probe together."""
        if survey.structure is not self._structure or len(self._known) > _MOST_KEPT:
            self._structure = survey.structure
            self.forget()
        self._passes += 1
        traits = self._traits = _traits(survey, request)
        known = self._known.get(traits)
        modules = survey.structure.modules
        own = [self._rows_due(known, request), int(request.unsupported is not None)]
        rows, is_any_unsupported = parallelism.largest_over_ranks(own, modules, device)
        if request.unsupported is not None:
            return Facts(refusal=str(request.unsupported), filter_error=request.unsupported)
        if rows and not is_any_unsupported:
            known = self._known[traits] = self._probed(known, rows, survey, request, backbone, device)
            while self._next_recheck <= self._passes:
                self._next_recheck *= _RECHECK_FACTOR
        if known is None or known.rows < self._rows_needed(request):
            message = "Centrifuge cannot probe the model while another rank's batch is not supported."
            return Facts(refusal=message, filter_error=NotImplementedError(message))
        self.latest = known.facts
        return known.facts

    def _probed(
        self, known: _Known | None, rows: int, survey: Survey, request: Request, backbone: Code, device: torch.device
    ) -> _Known:
        """A probe on fewer rows than before can only confirm the facts. If it does not, they are found anew."""
        facts = probe(survey, request, backbone, device, rows)
        rows_before = 0
        if known is not None and facts != known.facts:
            rows_before = known.rows
            self.forget()  # the facts for other kinds of call may be stale too
        (rows_before,) = parallelism.largest_over_ranks([rows_before], survey.structure.modules, device)
        if rows_before > rows:
            return _Known(probe(survey, request, backbone, device, rows_before), rows_before)
        return _Known(facts, rows if known is None else max(rows, known.rows))
