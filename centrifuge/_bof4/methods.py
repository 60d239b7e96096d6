"""Turns a user's recipe into what the kernels need to quantize a block."""

import torch

from centrifuge._bof4 import reference
from centrifuge._bof4.levels import BOF4, NF4
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Method

# Four times as many starts lower the error by about 0.1% more. BOF4-S's lopsided levels gain from the other sign.
_FACTORS = tuple(0.82 + 0.025 * i for i in range(18))
_TURNED_FACTORS = tuple(-0.95 - 0.04 * i for i in range(10))


def method_of(recipe: Recipe, dtype: torch.dtype = torch.float32) -> Method:
    recipe.check()  # it may have been changed since it was built
    levels = NF4 if recipe.variant == "nf4" else BOF4[recipe.variant, recipe.metric, recipe.block_size]
    signed = recipe.variant == "bof4-s"
    factors = (*_FACTORS, *(_TURNED_FACTORS if signed else ())) if recipe.search else ()
    rest = recipe.metric == "mae", factors, recipe.outlier_quantile, reference.largest(dtype)
    return Method(levels, recipe.block_size, signed, *rest)
