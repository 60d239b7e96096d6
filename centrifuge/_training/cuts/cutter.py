"""Says before each pass whether it can be cut, and whether that pays. One for each patched model."""

import functools
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from centrifuge._training.choose import Wishes, reads_padding
from centrifuge._training.cuts import nodes, obstacles, proof, trial
from centrifuge._training.cuts.costs import Costs, Uncut, costs_of
from centrifuge._training.cuts.inputs import MASK, POSITIONS, CannotCut, Inputs, has_multimodal_positions, keywords_of
from centrifuge._training.cuts.offer import KINDS, Cuts, Job, Kind, Offer
from centrifuge._training.cuts.planning import plan_cuts
from centrifuge._training.cuts.proof import Proof
from centrifuge._training.cuts.ranks import Ranks
from centrifuge._training.cuts.schedule import LEAST_WIDTH, Segment, in_one_chain, schedule
from centrifuge._training.layers.survey import Structure, Survey
from centrifuge._training.layers.unit import Code
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.packing.request import Request
from centrifuge._training.packing.rotary import rotary_limits
from centrifuge._training.prefixes import media
from centrifuge._training.prefixes.accumulation import Replan
from centrifuge._training.prefixes.plan import Plan
from centrifuge._training.prefixes.sharing import CacheTurn, Sharing
from centrifuge._training.probe.facts import Facts
from centrifuge._training.probe.schedule import Prober
from centrifuge._training.step import Step

_TOO_SHORT = (
    "Centrifuge computed some shared prefixes again in each micro-batch. Sharing one takes an extra call of this "
    "model, and these are too short to pay for that, or their left padding differs. Longer prefixes, padded on the "
    "right, are shared."
)


class Pass(NamedTuple):
    """All that is known of a pass before it is chosen."""

    step: Step
    survey: Survey
    facts: Facts
    request: Request
    wishes: Wishes
    device: torch.device


class _Wanted(NamedTuple):
    """This rank's own view of its batch."""

    inputs: Inputs | None = None
    jobs: dict[Segment, Job] | None = None  # None: no cut pays
    obstacle: str | None = None


class Cutter:
    def __init__(self, prober: Prober, sharing: Sharing) -> None:
        self._prober = prober
        self._sharing = sharing
        self._placeholders = sharing.placeholders
        self._costs: tuple[Structure, torch.device, Costs] | None = None
        self._ranks_have_images = False

    def is_in_charge(self, survey: Survey, request: Request, device: torch.device) -> bool:
        """Whether a prefix would be shared by cuts, and not as packed rows.

        Ranks that share the model's weights must all call it, and all get one answer.
        """
        structure = survey.structure
        if structure.config is None:
            return False
        if not self._prober.latest.layers_form_a_chain or self._ranks_have_images:
            return True
        if structure.decoder is structure.modules[0]:  # it has no tower
            return False
        has_images = bool(media.among(request.kwargs))
        ranks = Ranks(structure.modules, device)
        if not ranks.are_several:
            return has_images
        has_images, holds_rows = ranks.on_any(has_images, self._sharing.holds_packed_rows())
        self._ranks_have_images = has_images and not holds_rows
        return self._ranks_have_images

    # Costs.

    def _costs_for(self, now: Pass) -> Costs:
        structure = now.survey.structure
        if self._costs is None or self._costs[:2] != (structure, now.device):
            self._costs = structure, now.device, costs_of(structure, now.device)
        return self._costs[2]

    def _uncut(self, now: Pass) -> Uncut:
        tower_trains = bool(media.among(now.request.kwargs)) and not now.request.has_frozen_encoder
        return Uncut(not (tower_trains and now.wishes.trains), bool(now.facts.layers_in_parts))

    def replan(self, now: Pass) -> Replan:
        return Replan(cuts=True, fit=functools.partial(self._plan, now))

    def _plan(self, now: Pass, plan: Plan) -> Plan:
        longest = now.facts.shiftable_length if self._may_skip_left_padding(now) else 0
        cuts = plan_cuts(plan, self._placeholders, self._costs_for(now), self._uncut(now), longest)
        if not any(cuts.nodes):
            self._sharing.history.note(_TOO_SHORT)
        return cuts

    # This rank's batch.

    def _needed(self, now: Pass, turn: CacheTurn | None) -> Tensor | None:
        """The padding that a loss may read. None is all."""
        settings = now.step.settings
        scored = now.step.batch.scored
        no_rows = torch.zeros(now.request.shape or (), dtype=torch.bool, device="cpu")
        if turn is not None and turn.flush_later is None:  # the pass has no loss
            return no_rows
        if reads_padding(now.facts, now.survey, now.request, settings):
            return None
        if scored is not None and scored.shape == now.request.shape:
            return scored
        return no_rows if settings.compact else None

    def _may_skip_left_padding(self, now: Pass) -> bool:
        """Not if the first token has a loss. The row before may then have one too, here or in another micro-batch."""
        needed = self._needed(now, None)
        mask = now.request.stock_kwargs.get(MASK)
        if needed is None or needed.shape[-1] > now.facts.shiftable_length:
            return False
        if not isinstance(mask, Tensor) or mask.shape != needed.shape:
            return True
        up_to_the_first = (mask != 0).cumsum(1) <= 1
        return not (needed.to(mask.device) & up_to_the_first).any()

    def _inputs(self, now: Pass, backbone: Code, turn: CacheTurn | None) -> Inputs:
        structure = now.survey.structure
        kwargs = keywords_of(now.request, backbone)
        planned = None if turn is None else turn.cache.plan.batches[turn.turn]
        may_skip = (turn is not None and turn.flush_later is None) or self._may_skip_left_padding(now)
        with_left_padding = not may_skip or (planned is not None and planned.reads_left_padding)
        inputs = Inputs(kwargs, structure.modules[0], self._placeholders, self._needed(now, turn), with_left_padding)
        if any(inputs.last_position() + LEAST_WIDTH >= limit.length for limit in rotary_limits(structure.config)):
            raise CannotCut(
                "the rotary table depends on the length of the call. Keep sequences within the model's original context"
            )
        return inputs

    def _wanted(self, now: Pass, backbone: Code, turn: CacheTurn | None) -> _Wanted:
        try:
            inputs = self._inputs(now, backbone, turn)
        except CannotCut as reason:
            return _Wanted(obstacle=str(reason))
        keys = inputs.keys()
        costs = self._costs_for(now)
        obstacle = None
        if turn is not None:
            try:
                found = schedule(inputs.sequences, keys, nodes.to_use(inputs, turn), turn.turn, costs)
                nodes.check_copies(inputs, found, turn)
                if any(segment.node for segment in found.segments):
                    return _Wanted(inputs, {segment: nodes.job_for(segment, turn) for segment in found.segments})
            except CannotCut as reason:
                obstacle = str(reason)
        found = schedule(inputs.sequences, keys, [], 0, costs)
        if not found.shares or found.cost >= self._uncut(now).cost(inputs.sequences, keys, costs):
            return _Wanted(inputs, None, obstacle)
        try:
            nodes.check_copies(inputs, found, None)
        except CannotCut as reason:
            return _Wanted(inputs, None, str(reason))
        return _Wanted(inputs, dict.fromkeys(found.segments, Job.COMPUTE), obstacle)

    # The proof.

    def _prove(self, now: Pass, backbone: Code, inputs: Inputs, ranks: Ranks) -> Proof:
        """Most models are given their positions. One that counts them from its mask must be left to do that."""
        structure = now.survey.structure
        form = trial.form_of(inputs)
        may_count = POSITIONS not in inputs.given and not has_multimodal_positions(structure.modules[0])
        found = []
        for counts_positions in (True, False) if may_count else (True,):
            found.append(proof.prove(structure, now.facts, backbone, inputs, form, counts_positions))
            if not ranks.on_any(found[-1].failure is not None)[0]:
                return found[-1]
        return Proof(
            found[0].failure or "the model's cache failed Centrifuge's check on another rank. See that rank's warning"
        )

    def offer_for_a_cache(self, now: Pass, backbone: Code) -> Offer:
        """For a pass that returns its cache, with no other rank in it. Its last call must have every sequence."""
        if _obstacle(now):
            return Offer()
        try:
            inputs = self._inputs(now, backbone, None)
            costs = self._costs_for(now)
            found = in_one_chain(inputs.sequences, inputs.keys(), costs)
            nodes.check_copies(inputs, found, None)
        except CannotCut:
            return Offer()
        uncut = Uncut(shares_copies=False, runs_in_parts=False).cost(inputs.sequences, [], costs)
        if len(found.segments) < 2 or found.cost >= uncut:
            return Offer()
        proofs = self._prober.proofs()
        form = trial.form_of(inputs)
        if form not in proofs:
            proofs[form] = self._prove(now, backbone, inputs, Ranks(now.survey.structure.modules, now.device))
        if proofs[form].failure:
            return Offer()
        return Offer(Cuts(inputs, proofs[form], dict.fromkeys(found.segments, Job.COMPUTE), returns_cache=True))

    # All ranks.

    def offer(self, now: Pass, backbone: Code, turn: CacheTurn | None) -> Offer:
        """Ranks that share the model's weights must all call it."""
        ranks = Ranks(now.survey.structure.modules, now.device)
        if turn is None and not ranks.are_several and not _may_have_copies(now.request):
            return Offer()
        veto = _obstacle(now)
        wanted = _Wanted() if veto else self._wanted(now, backbone, turn)
        inputs = wanted.inputs
        proofs = self._prober.proofs()
        form = None if inputs is None else trial.form_of(inputs)
        is_due = wanted.jobs is not None and form not in proofs
        is_vetoed, is_any_due, is_any_unread = ranks.on_any(veto is not None, is_due, inputs is None)
        if is_vetoed or (is_any_due and is_any_unread):
            return Offer(
                obstacle=veto or wanted.obstacle or "another rank cannot share its batch. See that rank's warning"
            )
        if is_any_due and inputs is not None:
            proofs.setdefault(form, self._prove(now, backbone, inputs, ranks))

        offer = Offer(obstacle=wanted.obstacle)
        if wanted.jobs is not None and inputs is not None:
            if failure := proofs[form].failure:
                offer = Offer(obstacle=failure)
                if turn is None:  # or else a warning says so
                    self._sharing.history.note(f"Centrifuge shared less within a micro-batch. The cause: {failure}.")
            else:
                has_nodes = any(segment.node for segment in wanted.jobs)
                offer = offer._replace(cuts=Cuts(inputs, proofs[form], wanted.jobs, turn if has_nodes else None))
        return _with_idle_calls(offer, now.request, ranks)


def _obstacle(now: Pass) -> str | None:
    return (
        obstacles.in_the_call(now.request, now.step.settings, now.wishes)
        or obstacles.in_the_model(now.facts, now.survey)
        or obstacles.in_the_padding(now.request, now.facts)
    )


def _may_have_copies(request: Request) -> bool:
    batch, seq = request.shape or (1, 1)
    return (batch > 1 or request.kwargs.get(POSITIONS) is not None) and seq >= LEAST_RUN


def _with_idle_calls(offer: Offer, request: Request, ranks: Ranks) -> Offer:
    if not ranks.are_several or not ranks.on_any(offer.cuts is not None)[0]:
        return offer
    if offer.cuts is None:
        own = Counter([Kind(Job.COMPUTE, bool(media.among(request.kwargs)))])
    else:
        own = Counter({kind: len(offer.cuts.of_kind(kind)) for kind in KINDS})
    return offer._replace(idle_calls=ranks.idle_calls(own))
