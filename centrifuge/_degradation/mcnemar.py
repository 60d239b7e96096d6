"""`degradation_test`: whether one model scores worse than another on the same samples."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy import optimize, stats
from torch import Tensor

from centrifuge._degradation import ALPHA, COMBINATIONS, Degradation


def loss_bound(samples: int, worse: int, better: int, alpha: float) -> float:
    """The upper end of Tango's score interval for a paired difference.

    The continuity correction is 1, as worse - better moves in steps of 2 where every sample flips.
    """
    z = stats.norm.isf(alpha)

    def excess(loss: float) -> float:
        b, c = (2 * samples - worse + better) * loss - worse - better, -better * loss * (1 - loss)
        rate = (math.sqrt(max(b * b - 8 * samples * c, 0)) - b) / (4 * samples)  # the likeliest P(better), given loss
        variance = samples * (2 * rate + loss * (1 - loss))
        return samples * loss - (worse - better + 1) - z * math.sqrt(max(variance, 0))

    return 1.0 if worse == samples else optimize.brentq(excess, (worse - better) / samples, 1)


def p_value(worse: int, better: int) -> float:
    return float(stats.binom.sf(worse - 1, worse + better, 0.5))


def fisher(p_values: list[float]) -> float:
    if len(p_values) == 1 or not all(p_values):
        return min(p_values)
    return float(stats.combine_pvalues(p_values, "fisher").pvalue)


def _result(samples: int, worse: int, better: int, p: float, alpha: float, tasks: dict[str, Any]) -> Degradation:
    bound = loss_bound(samples, worse, better, alpha)
    return Degradation(p, p <= alpha, samples, worse, better, (worse - better) / samples, bound, tasks)


def _scores(given: Any, name: str) -> np.ndarray:
    if isinstance(given, Tensor):
        given = given.detach().cpu().double()
    elif isinstance(given, Mapping | set | frozenset | str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a sequence of scores, each 0 or 1; got {type(given).__name__}")
    else:
        given = [x.item() if isinstance(x, Tensor) and not x.dim() else x for x in given]
    scores = np.asarray(given)
    if scores.ndim != 1 or not scores.size:
        raise ValueError(
            f"{name} must hold one score for each sample; got the shape {list(scores.shape)}. "
            "Tokens of one text are not independent, so give each text one score."
        )
    if (wrong := np.flatnonzero((scores != 0) & (scores != 1))).size:
        raise ValueError(f"{name}[{wrong[0]}] is {scores.tolist()[wrong[0]]!r}, and each score must be 0 or 1")
    return scores.astype(bool)


def _one_task(baseline: Any, candidate: Any, alpha: float, key: str = "") -> Degradation:
    before, after = _scores(baseline, f"baseline{key}"), _scores(candidate, f"candidate{key}")
    if len(before) != len(after):
        raise ValueError(
            f"baseline{key} has {len(before)} scores and candidate{key} has {len(after)}; "
            "score both on the same samples, in the same order"
        )
    worse, better = int((before & ~after).sum()), int((after & ~before).sum())
    return _result(len(before), worse, better, p_value(worse, better), alpha, {})


def degradation_test(
    baseline: Iterable[float] | Mapping[str, Iterable[float]],
    candidate: Iterable[float] | Mapping[str, Iterable[float]],
    *,
    alpha: float = ALPHA,
    combine: str = COMBINATIONS[0],
) -> Degradation:
    """The exact one-sided McNemar test: is the candidate worse than the baseline?

    With w samples that got worse and b that got better, p = P(Binomial(w + b, 1/2) >= w). The samples must be
    independent of each other, which the tokens of one text are not.

    Args:
        baseline, candidate: a score of 0 or 1 for each sample, in the same order; or a dict of those, by task.
        alpha: the highest rate of false alarms.
        combine: how several tasks give one p-value. "pooled" adds their counts, and suits a loss that they share.
            "fisher" combines their p-values, and suits a loss in few of them. The counts and losses are pooled.
    """
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < 0.5:
        raise ValueError(f"alpha must be above 0 and below 0.5, such as 0.05; got {alpha!r}")
    if combine not in COMBINATIONS:
        raise ValueError(f"combine must be one of {', '.join(COMBINATIONS)}; got {combine!r}")
    alpha = float(alpha)
    if not isinstance(baseline, Mapping) or not isinstance(candidate, Mapping):
        return _one_task(baseline, candidate, alpha)
    if not baseline or baseline.keys() != candidate.keys():
        raise ValueError(f"baseline and candidate must name the same tasks; got {list(baseline)} and {list(candidate)}")
    tasks = {name: _one_task(baseline[name], candidate[name], alpha, f"[{name!r}]") for name in baseline}
    samples, worse, better = (sum(getattr(x, name) for x in tasks.values()) for name in ("samples", "worse", "better"))
    p = p_value(worse, better) if combine == "pooled" else fisher([x.p_value for x in tasks.values()])
    return _result(samples, worse, better, p, alpha, tasks)
