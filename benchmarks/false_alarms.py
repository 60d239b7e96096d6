"""How often `degradation_test` finds a loss in simulated scores: where there is none, and where there is one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from centrifuge import degradation_test

TRIALS, LOSSES = 10_000, (0, 0.05, 0.2)


def alarms(sizes: Sequence[int], loss: float, combine: str, trials: int) -> float:
    """Both models share each sample's difficulty, so their scores are correlated, as real ones are.

    The candidate's chance of a right answer is lower by the share `loss`.
    """
    random, count = np.random.default_rng(0), 0
    for _ in range(trials):
        ease = {str(i): random.beta(0.5, 0.5, size) for i, size in enumerate(sizes)}
        before, after = ({name: random.random(len(x)) < x * keep for name, x in ease.items()} for keep in (1, 1 - loss))
        count += degradation_test(before, after, combine=combine).significant
    return count / trials


if __name__ == "__main__":
    for sizes, combine in [([30], "pooled"), ([300], "pooled"), ([3000], "pooled")] + [
        ([40, 300, 1000], name) for name in ("pooled", "fisher")
    ]:
        rates = " | ".join(f"{alarms(sizes, loss, combine, TRIALS):.1%}" for loss in LOSSES)
        print(f"| {' + '.join(f'{n:,}' for n in sizes)}{f', {combine}' * (len(sizes) > 1)} | {rates} |", flush=True)
