"""Takes each pass through a model's backbone through its three stages: probe, choose, run."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache

from centrifuge._hf.masks import MaskRead
from centrifuge._hf.wrapper import Wrapper
from centrifuge._training.choose import Cutting, Decision, StrategyName, Wishes, choose
from centrifuge._training.cuts.cutter import Cutter, Pass
from centrifuge._training.cuts.offer import Offer
from centrifuge._training.cuts.strategy import Cut
from centrifuge._training.filtering import idle
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.filtering.strategy import Filtered
from centrifuge._training.history import History
from centrifuge._training.layers.attention import OwnAttention
from centrifuge._training.layers.survey import Survey, Surveyor
from centrifuge._training.model import agreement, returned_cache
from centrifuge._training.model.recomputation import RecomputationCheck
from centrifuge._training.packing import positions
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, tensors_in
from centrifuge._training.packing.packer import Packer, PackingRules
from centrifuge._training.packing.request import Request
from centrifuge._training.prefixes.accumulation import Replan
from centrifuge._training.prefixes.sharing import CacheTurn, Sharing
from centrifuge._training.prefixes.strategy import Cached
from centrifuge._training.probe.facts import Facts
from centrifuge._training.probe.schedule import Prober
from centrifuge._training.settings import NO_SECOND_OUTPUT, Settings
from centrifuge._training.step import Batch, Step
from centrifuge._training.strategies.context import Context
from centrifuge._training.strategies.driver import Driver
from centrifuge._training.strategies.filling_cache import FillingCache
from centrifuge._training.strategies.in_parts import InParts
from centrifuge._training.strategies.packed import Packed
from centrifuge._training.strategies.stock import Stock
from centrifuge._training.strategies.strategy import Strategy

STRATEGIES: dict[StrategyName, type[Strategy]] = {
    StrategyName.PACKED: Packed,
    StrategyName.IN_PARTS: InParts,
    StrategyName.STOCK: Stock,
}

FindTurn = Callable[[Replan], CacheTurn | None]  # finds the pass's turn at a prefix cache, if it has one


class Result(NamedTuple):
    output: Any  # the backbone's. Its hidden states may still be packed
    packer: Packer | None  # if they are
    step: Step


class Runner:
    """One for each patched model. `backbone` is the wrapper that stands in for the backbone's `forward`."""

    def __init__(self, model: nn.Module, backbone: Wrapper, surveyor: Surveyor, history: History) -> None:
        self.model = model
        self.backbone = backbone
        self.surveyor = surveyor
        self.history = history
        self.prober = Prober()
        self.sharing = Sharing(model, backbone.module, surveyor.structure.config, history, self._rerun)
        self.cutter = Cutter(self.prober, self.sharing)
        self.recomputation: RecomputationCheck | None = None
        self._settings: Settings | None = None  # of the latest pass

    def run(self, step: Step, request: Request, trains: bool, compiler: Any) -> Result:
        """`compiler` is `torch.compile`'s, if the whole model is compiled."""
        self._settings = step.settings
        key = self.sharing.count_pass()
        find_turn = functools.partial(self.sharing.turn_for, key, request, trains)
        result = self._run(step, request, find_turn, trains, compiler)
        self.sharing.end_pass(key, result.output, is_compiled=compiler is not None)
        return result

    def _rerun(self, request: Request, turn: CacheTurn) -> Any:
        """An exact pass that counts as no step. The prefix cache asks for one to flush a gradient out of turn."""
        assert self._settings is not None
        step = Step(self._settings, History(warnings=self.history.warnings), Batch())
        return self._run(step, request, lambda _: turn, trains=True, compiler=None).output

    def _probe(self, step: Step, request: Request, trains: bool, compiler: Any) -> Pass:
        device = self._device(request)
        survey = self.surveyor.survey(compiles_all=compiler is not None)
        facts = self.prober.facts(survey, request, self.backbone.__wrapped__, device)
        if step.batch.has_idle_rows and not step.filters:
            step = _skipping_idle_rows(step, facts, survey, request)
        return Pass(step, survey, facts, request, Wishes(trains, step.filters, step.batch.keep is not None), device)

    def _run(self, step: Step, request: Request, find_turn: FindTurn, trains: bool, compiler: Any) -> Result:
        now = self._probe(step, request, trains, compiler)
        step, survey, facts, _, wishes, device = now

        group = step.settings.sequence_parallel
        self.sharing.common_seed = None if group is None else agreement.agree(group, now, self.sharing.accumulation)

        offer = Offer()
        cutting = None
        may_cut = step.settings.compact is not False and group is None
        if may_cut and self.cutter.is_in_charge(survey, request, device):
            turn = find_turn(self.cutter.replan(now))
            offer = self.cutter.offer(now, self.backbone.__wrapped__, turn)
            cutting = Cutting(offer.is_cut, offer.obstacle)
        else:
            turn = find_turn(Replan(False, functools.partial(self.sharing.plan_for_rows, facts.shiftable_length)))
        wishes = wishes._replace(has_prefix_to_share=turn is not None)
        decision = choose(facts, survey, request, step.settings, wishes, cutting)
        if decision.error is not None:
            self.prober.forget()
            raise decision.error

        turn = turn if decision.uses_prefix_cache else None
        if decision.rules.saves_rows and not facts.mixes and (turn is None or turn.counts_from_first_token):
            request = positions.from_first_token(request, facts.shiftable_length)
        if turn is not None:
            request = replace(request, has_prefix_cache=True)
        context = Context(step, survey, facts, request, decision.rules, compiler)
        is_cut = decision.strategy is StrategyName.CUT
        strategy = Cut(context, offer) if is_cut else STRATEGIES[decision.strategy](context)
        if isinstance(step, FilteredStep):
            strategy = Filtered(strategy, step)
        if turn is not None:
            comparing = None if self.recomputation is None else self.recomputation.comparing
            strategy = Cached(strategy, turn, self.sharing, device, comparing)
        with self._checking_recomputation(step, decision, trains, compiler):
            output = self._drive(strategy, request)

        for reason in decision.reasons:
            step.history.warn(reason)
        step.uncheckpointed_layers = 0 if step.settings.fused_head else survey.uncheckpointed_layers
        if not is_cut:
            self.prober.note_packed(step.layout.packing.count)
        return _result(output, context)

    def run_for_a_cache(self, step: Step, request: Request, cache: dict[str, Any]) -> Result | None:
        """A pass that does not train, and fills an empty cache. None if only the stock model can make that.

        The `request` is without the arguments about the `cache`.
        """
        now = self._probe(step, request, trains=False, compiler=None)
        _, survey, facts, _, wishes, _ = now
        decision = choose(facts, survey, request, step.settings, wishes)
        if not decision.rules.saves_rows or survey.compiled or survey.hooked:
            return None
        if not facts.layers_form_a_chain:
            return self._cut_for_a_cache(now, cache)

        def packed(request: Request, step: Step) -> Result:
            context = Context(step, survey, facts, request, decision.rules, None)
            strategy = FillingCache(Packed(context))
            return _result(Driver(strategy).run(self.backbone.__wrapped__, request), context)

        def trial(request: Request) -> Any:
            result = packed(request, Step(step.settings, History(), Batch()))
            return None if result.packer is None else result.output

        proofs = self.prober.proofs()
        if FillingCache not in proofs:
            proofs[FillingCache] = returned_cache.is_stocks(survey.structure, self.backbone.__wrapped__, trial, request)
        if not proofs[FillingCache]:
            return None
        return packed(replace(request, kwargs=request.kwargs | cache), step)

    def _cut_for_a_cache(self, now: Pass, cache: dict[str, Any]) -> Result | None:
        now.step.batch.scored = None  # a cache has all rows
        offer = self.cutter.offer_for_a_cache(now, self.backbone.__wrapped__)
        if offer.cuts is None:
            return None
        context = Context(now.step, now.survey, now.facts, now.request, PackingRules(saves_rows=False), None)
        output = Driver(Cut(context, offer)).run(self.backbone.__wrapped__, now.request)
        keyword = offer.cuts.proof.cache_keyword
        for given in cache.values():
            if isinstance(given, Cache):  # the caller may read their own
                vars(given).update(vars(output[keyword]))
                output[keyword] = given
        return _result(output, context)

    def _drive(self, strategy: Strategy, request: Request) -> Any:
        """After any error, the next pass is probed anew."""
        try:
            return Driver(strategy).run(self.backbone.__wrapped__, request)
        except (NotRowWise, NeedsParts, OwnAttention, MaskRead) as cause:
            self.prober.forget()
            raise NotImplementedError(
                f"A layer of {type(self.model).__name__} has changed since Centrifuge probed it: {cause}. Call the "
                "model again, and Centrifuge will look at its layers anew."
            ) from cause
        except Exception:
            self.prober.forget()
            raise

    def _device(self, request: Request) -> torch.device:
        """Where the layers will run. Either the inputs or the weights may be offloaded to the CPU."""
        tensors = *tensors_in((request.args, request.kwargs))[:1], next(self.model.parameters())
        return next((x.device for x in tensors if not (x.is_cpu or x.is_meta)), torch.device("cpu"))

    def _checking_recomputation(
        self, step: Step, decision: Decision, trains: bool, compiler: Any
    ) -> AbstractContextManager[Any]:
        if self.recomputation is None or not trains:
            return nullcontext()
        if step.filters:
            raise NotImplementedError(NO_SECOND_OUTPUT)
        compiles_all = compiler is not None and decision.strategy is not StrategyName.STOCK
        return self.recomputation.during_pass(self.surveyor.structure, compiles_all)


def _result(output: Any, context: Context) -> Result:
    return Result(output, context.packer if context.packer.leaves_out_rows else None, context.step)


def _skipping_idle_rows(step: Step, facts: Facts, survey: Survey, request: Request) -> Step:
    """A filtered step that drops nothing, if the model allows one."""
    if obstacle := idle.obstacle(facts, survey, request, step.settings):
        step.history.note(f"Centrifuge runs a backward for sequences with no advantage. The cause: {obstacle}.")
        return step
    return FilteredStep(step.settings, step.history, step.batch, step.layout.virtual_tokens, drop=0)
