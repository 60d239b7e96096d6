"""Whether one model scores worse than another. The test itself is in `mcnemar`, which is slow to import."""

from __future__ import annotations

from dataclasses import dataclass, field

ALPHA = 0.05
COMBINATIONS = ("pooled", "fisher")


@dataclass(frozen=True)
class Degradation:
    """The result of `degradation_test`. Losses are shares of the samples: 0.02 is two points of accuracy."""

    p_value: float
    significant: bool  # p_value <= alpha
    samples: int
    worse: int  # the baseline scored 1, and the candidate 0
    better: int
    loss: float  # (worse - better) / samples
    loss_bound: float  # the true loss is at most this, with a confidence of 1 - alpha
    tasks: dict[str, Degradation] = field(default_factory=dict)

    def __bool__(self) -> bool:
        raise TypeError("A test's result is neither true nor false; read its .significant or .p_value")
