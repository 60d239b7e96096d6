"""Decides how a pass runs, before it starts. This reads its arguments and changes nothing."""

import enum
from typing import NamedTuple

from centrifuge._training.history import EVERY_ROW, FP8, PREFIX_AGAIN, Reason
from centrifuge._training.layers.attention import Route
from centrifuge._training.layers.survey import Survey
from centrifuge._training.layers.unit import Unit
from centrifuge._training.packing.arguments import cannot_slice
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.packing.inputs import first_not_by_token
from centrifuge._training.packing.packer import PackingRules
from centrifuge._training.packing.request import Request
from centrifuge._training.probe.facts import Facts
from centrifuge._training.provenance import first_unknown
from centrifuge._training.settings import NO_FILTERING_IN_SLICES, Settings

BETWEEN_LAYERS = "the model's code reads or changes the hidden states between its layers"


class StrategyName(enum.Enum):
    PACKED = enum.auto()  # every layer runs whole on the packed rows
    IN_PARTS = enum.auto()  # some layers run on the batch, and their parts on the packed rows
    CUT = enum.auto()  # the model is called on parts of the batch, and goes on from its own cache
    STOCK = enum.auto()  # the model runs as it is


class Wishes(NamedTuple):
    """What the pass is for."""

    trains: bool
    filters: bool = False
    has_keep: bool = False  # the batch names the rows that carry gradient
    has_prefix_to_share: bool = False  # with other micro-batches of its step


class Cutting(NamedTuple):
    """For a pass whose prefixes can be shared only through the model's own cache."""

    is_offered: bool = False  # it can be cut, and that pays
    obstacle: str | None = None  # to cuts that may have paid


class Decision(NamedTuple):
    strategy: StrategyName
    rules: PackingRules = PackingRules(saves_rows=False)
    uses_prefix_cache: bool = False
    reasons: tuple[Reason, ...] = ()  # for whatever is not saved
    error: Exception | None = None  # to raise, in the place of the pass


def choose(
    facts: Facts, survey: Survey, request: Request, settings: Settings, wishes: Wishes, cutting: Cutting | None = None
) -> Decision:
    if settings.sequence_parallel is not None and (error := _error_in_slices(facts, survey, wishes)):
        return Decision(StrategyName.STOCK, error=error)
    if wishes.filters and facts.filter_error is not None:
        return Decision(StrategyName.STOCK, error=facts.filter_error)
    if facts.refusal is not None and not wishes.filters:
        reason = Reason.saying(
            f"{facts.refusal} So this pass runs without Centrifuge. The result is right, and nothing is saved."
        )
        return Decision(StrategyName.STOCK, reasons=(reason,))

    of_cuts = []
    if cutting is not None and cutting.obstacle is not None and wishes.has_prefix_to_share:
        of_cuts.append(Reason.for_computing(PREFIX_AGAIN, cutting.obstacle))
    if cutting is not None and cutting.is_offered:
        return Decision(StrategyName.CUT, reasons=(*of_cuts, *([FP8] if facts.uses_fp8 else [])))

    reasons = _reasons_in_the_model(facts, survey, wishes) + of_cuts
    obstacle = _obstacle_to_packing(facts, survey, wishes)
    if obstacle is not None and settings.compact is not False and _may_have_rows_to_save(request):
        reasons.append(Reason.for_computing(EVERY_ROW, obstacle))
    rules = _packing_rules(facts, survey, request, settings, saves_rows=obstacle is None)

    may_cache = wishes.has_prefix_to_share and cutting is None
    cache_obstacle = _obstacle_to_caching(facts, survey, request, rules, wishes) if may_cache else None
    if cache_obstacle is not None:
        reasons.append(Reason.for_computing(PREFIX_AGAIN, cache_obstacle))

    strategy = StrategyName.IN_PARTS if facts.layers_in_parts else StrategyName.PACKED
    return Decision(strategy, rules, may_cache and cache_obstacle is None, tuple(reasons))


def _error_in_slices(facts: Facts, survey: Survey, wishes: Wishes) -> Exception | None:
    """What sequence parallelism raises, where a rank cannot run the layers on its own slice of the rows."""
    if wishes.filters:
        return NotImplementedError(NO_FILTERING_IN_SLICES)
    cause: str | None
    if facts.refusal is not None:
        cause = f"only the stock model can run this pass. {facts.refusal.removesuffix('.')}"
    elif facts.route is Route.NONE:
        cause = facts.why_own_attention
    elif facts.mixes:
        cause = "it is a hybrid: some layers mix tokens by other means than attention, such as a recurrence"
    elif facts.layers_in_parts:
        cause = f"{facts.layers_in_parts[0].name} must see the whole batch"
    elif facts.keeper_of_statistics is not None:
        cause = f"{facts.keeper_of_statistics} keeps statistics of all tokens"
    elif any(each.behaviour.communicates for each in facts.packable.values()) and not survey.gathers_in_layers:
        cause = "its layers use tensor or expert parallelism"
    else:
        cause = _obstacle_to_packing(facts, survey, wishes)
    return None if cause is None else cannot_slice(survey.structure.name, cause)


def _reasons_in_the_model(facts: Facts, survey: Survey, wishes: Wishes) -> list[Reason]:
    reasons = [
        Reason.for_computing("computes every token in one module of a layer", cause)
        for cause in facts.unpackable_matrices
    ]
    if facts.route is Route.NONE and wishes.trains:
        message = (
            f"Centrifuge skips tokens in the linear layers and MLPs of {survey.structure.name}, and no more. The "
            f"result is right, and less is saved. The cause: {facts.why_own_attention}."
        )
        reasons.append(Reason.saying(message))
    if facts.uses_fp8:
        reasons.append(FP8)
    return reasons


def _may_have_rows_to_save(request: Request) -> bool:
    batch, seq = request.shape or (1, 1)
    may_have_several_documents = batch > 1 or request.kwargs.get("position_ids") is not None
    return request.kwargs.get("attention_mask") is not None or (may_have_several_documents and seq >= LEAST_RUN)


def _obstacle_to_packing(facts: Facts, survey: Survey, wishes: Wishes) -> str | None:
    """Why every row of the batch must be computed."""
    if survey.gathers_at_each_call and facts.layers_in_parts:
        return "ZeRO-3 or FSDP1 gathers weights inside layers that need the whole batch, as a hybrid's do. Use FSDP2"
    if not survey.hooked:
        return None
    for unit in survey.structure.layers:
        if (module := survey.hooked_inside(unit)) is not None:
            return (
                f"a hook on a {type(module).__name__} in {unit.name} must see the batch. Remove the hook while you "
                "train, or put it on the whole layer"
            )
        if unit.is_compiled and survey.is_hooked(unit) and not wishes.filters:
            return (
                f"{unit.name} is compiled together with its hooks. Remove the hooks while you train, or do not "
                "compile that layer"
            )
    return None


def reads_padding(facts: Facts, survey: Survey, request: Request, settings: Settings) -> bool:
    """Whether anything but a labelled loss may read the rows of padding."""
    may_read = request.returns_hidden_states or request.returns_unmasked_side_outputs
    return bool(survey.hooked or facts.keeper_of_statistics or (may_read and not settings.compact))


def _packing_rules(
    facts: Facts, survey: Survey, request: Request, settings: Settings, saves_rows: bool
) -> PackingRules:
    on_batch = [module for unit in facts.layers_in_parts for module in unit.modules]
    return PackingRules(
        saves_rows=saves_rows and settings.compact is not False,
        skips_padding=not reads_padding(facts, survey, request, settings),
        mixes=facts.mixes,
        is_observed=request.returns_hidden_states or not survey.hooked.issubset(survey.structure.outside),
        makes_leaves=survey.makes_leaves,
        has_unknown_code=survey.has_unknown_code_outside or first_unknown(on_batch) is not None,
        obstacle_to_copies=_hook_outside_the_layers(survey),
        group=settings.sequence_parallel,
    )


def _hook_outside_the_layers(survey: Survey) -> str | None:
    """One after the layers, as on a transformers model's final norm, gets the batch and does no harm."""
    if not survey.hooked:
        return None
    structure = survey.structure
    harmless = set() if structure.config is None else {unit.module for unit in structure.final_norms}
    for module in structure.outside:
        if module in survey.hooked and module not in harmless:
            return (
                f"a hook on a {type(module).__name__} may give each copy a gradient of its own. Remove the hook while "
                "you train"
            )
    return None


def _obstacle_to_caching(
    facts: Facts, survey: Survey, request: Request, rules: PackingRules, wishes: Wishes
) -> str | None:
    """Why the rows of another micro-batch cannot stand for this one's."""
    if facts.mixes:
        return "a layer mixes tokens by other means than attention, and its state is not cached"
    if facts.layers_in_parts or not rules.saves_rows:
        return "a layer must see the whole batch"
    if rules.is_observed:
        return (
            "the layers' outputs are read, by a hook or for output_hidden_states. Remove the hook, or leave that "
            "option out"
        )
    if facts.reads_between_layers or len(set(facts.layers)) < len(facts.layers):
        return BETWEEN_LAYERS
    if facts.later_masks is None:
        return "the layers get several attention masks that transformers did not build. Pass a 2-D attention_mask"
    if wishes.has_keep:
        return "the batch has a keep mask. Leave it out, and let select choose the tokens"
    if survey.gathers_in_layers:
        return "ZeRO-3 or FSDP1 gathers weights inside the layers. Use FSDP2 or ZeRO-2"
    if request.shape is not None and (name := first_not_by_token(request, request.shape[1])) is not None:
        return f"the input {name} has no entry for each token. Leave it out if the model does not need it"
    for unit in facts.layers:
        if cause := _obstacle_in_a_layer(unit, facts, survey, wishes):
            return f"{unit.name} {cause}"
    return rules.obstacle_to_copies


def _obstacle_in_a_layer(unit: Unit, facts: Facts, survey: Survey, wishes: Wishes) -> str | None:
    """A cached prefix is computed twice, and must come out the same both times."""
    behaviour = facts.packable[unit].behaviour
    if behaviour.counts_calls:
        return "counts its calls, and may give other results in each"
    if behaviour.attentions != 1 or behaviour.results != 1:
        return "does not attend exactly once, or returns more than its hidden states"
    hides_dropout = (
        behaviour.has_dropout
        and wishes.trains
        and (
            unit in survey.compiled
            or behaviour.has_checkpointed_dropout
            or not set(unit.modules).isdisjoint(survey.structure.checkpoints)
        )
    )
    if hides_dropout or behaviour.has_other_noise or behaviour.has_unknown_noise:
        return (
            "draws random numbers that cannot be repeated, as router jitter or compiled dropout does. Set that noise "
            "to 0"
        )
    return None
