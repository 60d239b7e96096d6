"""Finds the settings with which a model draws noise, such as dropout."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

_NOISE = re.compile("drop|jitter|neftune_noise")  # in the name of a module's attribute


def noise_settings(modules: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str]]:
    """Each one that is not zero: its module's attributes, and its name."""
    found = []
    for module in modules:
        is_dropout = "Dropout" in type(module).__name__
        for name, x in vars(module).items():
            if type(x) in (int, float) and x and (_NOISE.search(name) or (is_dropout and name == "p")):
                found.append((vars(module), name))
    return found
