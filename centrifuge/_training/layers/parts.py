"""The call of a module inside a layer, or after the layers. It can be packed if its input has the batch's rows."""

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from centrifuge._runtime.private import pytree
from centrifuge._training.layers.unit import Code
from centrifuge._training.packing.arguments import Arguments


class CallByToken(NamedTuple):
    """A call whose first tensor is [batch, seq, ...]."""

    forward: Code
    arguments: Arguments
    hidden: Tensor  # that first tensor
    was_flat: bool


def _flattening(forward: Code, are_flat: list[bool], structure: Any, *leaves: Any) -> Any:
    flat = [x.flatten(0, 1) if is_flat else x for x, is_flat in zip(leaves, are_flat, strict=True)]
    args, kwargs = structure.unflatten(flat)
    return forward(*args, **kwargs)


def call_by_token(forward: Code, arguments: Arguments, shape: tuple[int, ...], may_be_flat: bool) -> CallByToken | None:
    """None if the input has other rows than the batch's. If it `may_be_flat`, those may be [batch * seq, hidden]."""
    leaves, structure = pytree.tree_flatten(arguments)
    hidden = next((x for x in leaves if isinstance(x, Tensor)), None)
    if hidden is None or not shape:
        return None
    are_flat = [may_be_flat and isinstance(x, Tensor) and x.shape[:-1] == (math.prod(shape),) for x in leaves]
    if are_flat[0]:
        by_token = [x.unflatten(0, shape) if is_flat else x for x, is_flat in zip(leaves, are_flat, strict=True)]
        flattening = functools.partial(_flattening, forward, are_flat, structure)
        return CallByToken(flattening, (tuple(by_token), {}), by_token[0], was_flat=True)
    if hidden.dim() > 2 and hidden.shape[:2] == shape:
        return CallByToken(forward, arguments, hidden, was_flat=False)
    return None
