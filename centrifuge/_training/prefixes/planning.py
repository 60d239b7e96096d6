"""Plans one optimizer step's micro-batches, and takes them through the plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.layers import parallelism
from centrifuge._training.prefixes import gradients, grouping, rotary, tokens
from centrifuge._training.prefixes.accumulation import Accumulation
from centrifuge._training.prefixes.plan import Plan
from centrifuge._training.prefixes.sharing import Sharing


def plans_for(read: list[dict[str, tokens.Tokens]]) -> list[Plan]:
    """One for each input of the micro-batches that has enough to share."""
    names = dict.fromkeys(name for batch in read for name in batch)
    plans = (Plan([batch.get(name) for batch in read]) for name in names)
    return [plan for plan in plans if plan.pays]


def _saved(plans: list[Plan]) -> int:
    return sum(plan.saved for plan in plans)


def rows_to_compute(batches: list[Any], sharing: Sharing) -> int:
    """An estimate, for micro-batches that run in this order."""
    read = tokens.read_all(batches, sharing.placeholders)
    distinct = sum(grouping.distinct_rows([grouping.Summary.of(x)]) for batch in read for x in batch.values())
    return distinct - _saved(plans_for(read))


def in_order(batches: list[Any], sharing: Sharing) -> list[Any]:
    """Those with one prefix after each other. The same list, if they have no prefix to share."""
    read = tokens.read_all(batches, sharing.placeholders)
    places = grouping.depth_first(read)
    is_better = places != sorted(places) and plans_for([read[i] for i in places])
    return [batches[i] for i in places] if is_better else batches


def plan(
    batches: list[Any], sharings: Sequence[Sharing], obstacle: str | None = None, trains: bool = True
) -> Accumulation:
    """Plans a step for these models. With an `obstacle`, or a hook on a parameter, no gradient is held back."""
    first = sharings[0]
    given = tokens.read_all(batches, first.placeholders)
    read = rotary.by_rotary_table(given, first.config)
    accumulation = Accumulation(plans_for(read), len(batches))
    has_lost_some = sum(map(len, read)) < sum(map(len, given))
    if has_lost_some and _saved(plans_for(given)) > _saved(accumulation.plans):
        first.warn(
            "dynamic RoPE gives each long micro-batch a table of its own. Keep sequences within max_position_embeddings"
        )
    if not accumulation.plans:
        return accumulation
    for sharing in sharings:
        sharing.is_sharded = parallelism.is_sharded_model(sharing.model)
        accumulation.join(sharing, [*sharing.model.parameters()], [*sharing.backbone.parameters()])
        if trains:
            obstacle = obstacle or gradients.hook_obstacle(sharing.model.parameters())
    if obstacle:
        accumulation.holds_gradient = False
        first.warn(obstacle)
    return accumulation


@contextmanager
def turn(accumulation: Accumulation) -> Iterator[None]:
    """Around one micro-batch's passes and their backward."""
    sharings: list[Any] = list(accumulation.parameters)
    try:
        with all_swapped((vars(sharing), "accumulation", accumulation) for sharing in sharings):
            yield
            accumulation.advance()
    except BaseException:
        accumulation.close()
        raise
    if accumulation.turn == accumulation.turns and not accumulation.is_over:
        accumulation.close()
        if sharings and not (accumulation.has_matched or sharings[0].obstacle):
            sharings[0].warn(
                "the model is not called on each micro-batch's input_ids in turn. Pass each micro-batch to the model "
                "unchanged"
            )
