"""`degradation_test` against exact arithmetic, and its error rates by simulation."""

import math
import runpy
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import centrifuge

stats = pytest.importorskip("scipy.stats")
mcnemar = pytest.importorskip("centrifuge._degradation.mcnemar")
degradation_test = centrifuge.degradation_test


def scores(worse, better, right=0, wrong=0):
    return (
        [1] * worse + [0] * better + [1] * right + [0] * wrong,
        [0] * worse + [1] * better + [1] * right + [0] * wrong,
    )


def tasks(*counts):
    return [{str(i): scores(*x)[side] for i, x in enumerate(counts)} for side in (0, 1)]


def exact(worse, better):
    flips = worse + better
    return float(Fraction(sum(math.comb(flips, k) for k in range(worse, flips + 1)), 2**flips))


@pytest.mark.parametrize(
    ("worse", "better"), [(0, 0), (1, 0), (0, 7), (4, 0), (5, 0), (8, 2), (9, 9), (30, 17), (1100, 950), (900, 3)]
)
def test_the_p_value_is_exact_and_ignores_unchanged_samples(worse, better):
    result = degradation_test(*scores(worse, better, 40, 11))
    assert result.p_value == pytest.approx(exact(worse, better), rel=1e-10, abs=0)
    assert (result.worse, result.better, result.samples) == (worse, better, worse + better + 51)
    assert result.significant is (exact(worse, better) <= 0.05)
    assert result.loss == (worse - better) / result.samples < result.loss_bound


def test_a_million_samples():
    result = degradation_test(*map(np.array, scores(301_000, 299_000, 400_000)))
    assert result.p_value == pytest.approx(stats.norm.sf(1999 / 600_000**0.5), rel=1e-4)


def test_tasks_are_pooled_or_combined_by_fishers_method():
    counts = (9, 1, 20), (10, 12, 5), (0, 0, 3)
    pooled, fisher = (degradation_test(*tasks(*counts), combine=name) for name in ("pooled", "fisher"))
    assert pooled.p_value == pytest.approx(exact(19, 13))
    half = -math.log(exact(9, 1) * exact(10, 12))
    assert fisher.p_value == pytest.approx(math.exp(-half) * (1 + half + half**2 / 2))
    assert fisher.tasks == pooled.tasks == {str(i): degradation_test(*scores(*x)) for i, x in enumerate(counts)}
    assert degradation_test(*tasks((2000, 0), (1, 1)), combine="fisher").p_value == 0


@pytest.mark.parametrize(
    "convert", [tuple, iter, np.array, lambda x: torch.tensor(x).bfloat16(), lambda x: list(torch.tensor(x).bool())]
)
def test_scores_come_in_any_container(convert):
    assert degradation_test(*map(convert, scores(6, 1, 2))) == degradation_test(*scores(6, 1, 2))


@pytest.mark.parametrize(
    ("baseline", "candidate", "options", "message"),
    [
        ([1, 0], [1], {}, "2 scores and candidate has 1"),
        ([], [], {}, "one score for each sample"),
        ([[1, 0]], [[1, 1]], {}, "not independent"),
        ([1, 0.5], [1, 1], {}, r"baseline\[1\] is 0.5"),
        ([1, 1], [1, math.nan], {}, r"candidate\[1\] is nan"),
        ([1, None], [1, 1], {}, r"baseline\[1\] is None"),
        (["1"], [1], {}, r"baseline\[0\] is '1'"),
        ({"a": [1]}, {"b": [1]}, {}, "the same tasks"),
        ({"a": [1]}, {"a": [2]}, {}, r"candidate\['a'\]\[0\] is 2"),
        ({0: [1]}, [1], {}, "a sequence of scores"),
        ([1], [1], {"alpha": 0.95}, "alpha"),
        ([1], [1], {"combine": "mean"}, "pooled, fisher"),
    ],
)
def test_bad_input_is_named(baseline, candidate, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        degradation_test(baseline, candidate, **options)


def test_a_result_cannot_be_mistaken_for_its_verdict():
    with pytest.raises(TypeError, match="significant"):
        bool(degradation_test([1], [1]))


@pytest.mark.parametrize(("sizes", "combine"), [([300], "pooled"), ([40, 300], "pooled"), ([40, 300], "fisher")])
@pytest.mark.rare(when=lambda sizes, combine: combine == "pooled" and len(sizes) > 1)
def test_false_alarms_stay_within_alpha_and_real_losses_are_found(sizes, combine):
    alarms = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/false_alarms.py"))["alarms"]
    assert 0.01 < alarms(sizes, 0, combine, 600) <= 0.05
    assert alarms(sizes, 0.25, combine, 60) > 0.9


@pytest.mark.parametrize("samples", [5, 40])
def test_the_bound_covers_the_true_loss(samples):
    """Summed over all outcomes, for every pair of rates on a grid."""
    outcomes = np.array([(w, b, samples - w - b) for w in range(samples + 1) for b in range(samples + 1 - w)])
    bounds = np.array([mcnemar.loss_bound(samples, w, b, 0.05) for w, b, _ in outcomes])
    rates = [(w, b) for w in np.arange(0.001, 1, 0.02) for b in (1e-9, 0.01, 0.05, 0.2, 0.45) if w + b < 1]
    missed = [stats.multinomial.pmf(outcomes, samples, (w, b, 1 - w - b)) @ (bounds < w - b) for w, b in rates]
    assert 0.02 < max(missed) <= 0.05


def test_no_flips_still_leave_room_for_a_loss():
    assert 1 - 0.05 ** (1 / 100) < degradation_test(*scores(0, 0, 100)).loss_bound < 0.05
