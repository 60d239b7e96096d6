"""Finds the settings with which a model draws noise, such as dropout."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The ops, other than dropout, that draw a number for each element.
FILLS = {Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_}
DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli, *FILLS}


class NoiseSetting(NamedTuple):
    attributes: dict[str, Any]  # of a module or a config
    name: str

    @property
    def is_on(self) -> bool:
        return bool(self.attributes.get(self.name))


@functools.cache
def _names_noise(name: str) -> bool:
    return re.search("drop|jitter|neftune_noise", name) is not None


def all_noise_settings(owners: Iterable[object]) -> list[NoiseSetting]:
    found = []
    for owner in owners:
        is_dropout = "Dropout" in type(owner).__name__
        for name, x in vars(owner).items():
            if type(x) in (int, float) and (_names_noise(name) or (is_dropout and name == "p")):
                found.append(NoiseSetting(vars(owner), name))
    return found


def noise_settings(owners: Iterable[object]) -> list[NoiseSetting]:
    """Those that are not zero."""
    return [setting for setting in all_noise_settings(owners) if setting.is_on]
