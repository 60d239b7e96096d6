"""Derives BOF4's levels. `python -m centrifuge._bof4.solver` prints the table that is shipped.

In a block of n Gaussian weights whose largest magnitude is m, the others are Gaussian within (-m, m), and are
coded as x = w / m. An error e in x is an error m e in w, so Lloyd's iteration weighs x by m^2 for the squared
error and by m for the absolute one. The integrals over m are done on a grid, with no sampling.
"""

import itertools

import numpy as np
import torch

from centrifuge._bof4.levels import BLOCK_SIZES, METRICS

_FIXED = {"bof4-s": (7, 15), "bof4": (0, 7, 15)}  # which levels stay at -1, 0 and 1


def solve(variant: str, metric: str, block_size: int) -> list[float]:
    m, x = torch.linspace(0.01, 7, 700).double()[:, None], torch.linspace(-1, 1, 4001).double()
    # The density of m, over the probability that a weight lies within (-m, m). Constant factors cancel.
    density = (-m * m / 2).exp() * torch.erf(m / 2**0.5) ** (block_size - 2)
    mass = (density * m ** (2 if metric == "mse" else 1) * torch.special.ndtr(m * x)).sum(0).numpy()
    moment = -(density * m * (-((m * x) ** 2) / 2).exp() / (2 * torch.pi) ** 0.5).sum(0).numpy()
    levels, grid = np.concatenate((np.linspace(-1, 0, 8), np.linspace(0, 1, 9)[1:])), x.numpy()
    free = [i for i in range(16) if i not in _FIXED[variant]]
    for _ in range(1000):
        bounds = np.concatenate(([-1], (levels[1:] + levels[:-1]) / 2, [1]))
        below = np.interp(bounds, grid, mass)
        if metric == "mse":
            levels[free] = (np.diff(np.interp(bounds, grid, moment)) / np.diff(below))[free]
        else:
            levels[free] = np.interp((below[1:] + below[:-1]) / 2, mass, grid)[free]
    return [round(float(level), 6) for level in levels]


if __name__ == "__main__":
    for key in itertools.product(_FIXED, METRICS, BLOCK_SIZES):
        found = [f"{level:.6f}," for level in solve(*key)]
        print(f"    {key}: (".replace("'", '"'), *(" ".join(found[i : i + 8]) for i in (0, 8)), sep="\n        ")
        print("    ),")
