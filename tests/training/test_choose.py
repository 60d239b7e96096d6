"""`choose` picks a pass's strategy from its arguments alone, and gives a reason for each saving that is lost."""

import warnings
from dataclasses import replace

import pytest
from models import build, facts_of, grouped

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.choose import StrategyName, Wishes, choose
from centrifuge._training.packing.request import Request

SHARING = Wishes(trains=True, has_prefix_to_share=True)


@pytest.fixture(scope="module")
def usual():
    """The arguments of `choose` for a Llama's micro-batch, whose step has a prefix to share."""
    model = centrifuge.patch(build())
    model(**grouped())
    patch = patch_of(model, TRAINING)
    kwargs = {name: x for name, x in grouped().items() if name != "labels"}
    return {
        "facts": facts_of(model),
        "survey": patch.runner.surveyor.survey(compiles_all=False),
        "request": Request((), kwargs, kwargs, shape=(4, 48)),
        "settings": patch.settings,
        "wishes": SHARING,
    }


def decide(usual, argument, **changes):
    """The decision with these fields of one argument changed."""
    return choose(**usual | {argument: replace(usual[argument], **changes)})


def messages(decision):
    return " ".join(reason.message for reason in decision.reasons)


def test_the_usual_pass_saves_everything(usual):
    decision = choose(**usual)
    assert (decision.strategy, decision.reasons, decision.error) == (StrategyName.PACKED, (), None)
    assert decision.uses_prefix_cache
    assert decision.rules.saves_rows
    assert decision.rules.skips_padding


def test_it_warns_of_nothing_itself_and_decides_the_same_each_time(usual):
    with warnings.catch_warnings(action="error"):
        first, second = (decide(usual, "facts", mixes=True) for _ in range(2))
    assert first.reasons
    assert first == second


def test_a_layer_that_is_not_packable_runs_in_parts(usual):
    facts = usual["facts"]
    others = {unit: each for unit, each in facts.packable.items() if unit is not facts.layers[1]}
    decision = decide(usual, "facts", packable=others)
    assert decision.strategy is StrategyName.IN_PARTS
    assert decision.rules.saves_rows
    assert not decision.uses_prefix_cache
    assert "a layer must see the whole batch" in messages(decision)


def test_a_refusal_leaves_an_exact_pass_to_the_stock_model_and_stops_a_filtered_one(usual):
    error = NotImplementedError("It cannot be filtered.")
    refused = usual | {"facts": replace(usual["facts"], refusal="It has a capacity.", filter_error=error)}
    exact = choose(**refused)
    assert (exact.strategy, exact.error, exact.uses_prefix_cache) == (StrategyName.STOCK, None, False)
    assert messages(exact).startswith("It has a capacity.")
    assert choose(**refused | {"wishes": Wishes(trains=True, filters=True)}).error is error


def test_a_hook_inside_a_layer_stops_all_saving_and_is_named(usual):
    mlp = usual["facts"].layers[1].module.mlp
    decision = decide(usual, "survey", hooked=frozenset([mlp]))
    assert not decision.rules.saves_rows
    assert not decision.uses_prefix_cache
    assert "a hook on a LlamaMLP in model.layers.1" in messages(decision)


@pytest.mark.parametrize(
    ("argument", "changes", "cause"),
    [
        ("facts", {"mixes": True}, "its state is not cached"),
        ("facts", {"reads_between_layers": True}, "between its layers"),
        ("facts", {"later_masks": None}, "several attention masks"),
        ("survey", {"gathers_in_layers": True}, "gathers weights inside the layers"),
        ("request", {"returns_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_what_stops_the_cache_leaves_the_micro_batch_packed(usual, argument, changes, cause):
    decision = decide(usual, argument, **changes)
    assert (decision.strategy, decision.uses_prefix_cache, decision.rules.saves_rows) == (
        StrategyName.PACKED,
        False,
        True,
    )
    assert len(decision.reasons) == 1
    assert cause in messages(decision)
    assert decide(usual | {"wishes": Wishes(trains=True)}, argument, **changes).reasons == ()  # as nothing is lost
