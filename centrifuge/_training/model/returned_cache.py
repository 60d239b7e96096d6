"""A pass that returns a cache runs on packed rows only where a trial shows that it leaves the stock model's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from centrifuge._training.layers import states
from centrifuge._training.layers.survey import Structure
from centrifuge._training.layers.unit import Code
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.packing.lazy import materialize
from centrifuge._training.packing.request import Request
from centrifuge._training.probe.conditions import tolerance, without_trace
from centrifuge._training.probe.row_checks import FAULTS


def _results(output: Any) -> dict[object, Tensor]:
    found: dict[object, Tensor] = {"hidden": materialize(output[0])}
    for x in output.values():
        if isinstance(x, Cache):
            found.update(states.tensors(x).items())
    return found


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    """A fault would be in the layout, and far beyond rounding."""
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    bound = 8 * tolerance([wanted], wanted.device, 1e-4)
    return bool((found.float() - wanted.float()).norm() <= bound * wanted.float().norm())


def is_stocks(structure: Structure, backbone: Code, packed: Callable[[Request], Any], request: Request) -> bool:
    """Tries two short sequences with one prefix, in the form of the `request`.

    `packed` runs a pass our way, and returns None if that shared no row.
    """
    device = request.kwargs["input_ids"].device
    columns = torch.arange(LEAST_RUN + 4, device=device).repeat(2, 1)
    ids = columns % 16 + 3
    ids[1, LEAST_RUN:] += 1
    own = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": columns}
    kwargs = request.kwargs | {"use_cache": True}
    for name, x in request.kwargs.items():
        if isinstance(x, Tensor) and x.dim() > 1:
            kwargs[name] = own.get(name, torch.zeros_like(ids)).to(x).expand(*x.shape[:-2], -1, -1)
    try:
        with without_trace(structure, device):
            output = packed(replace(request, kwargs=kwargs, shape=tuple(ids.shape)))
            if output is None:
                return False
            found = _results(output)
            wanted = _results(backbone(**kwargs))
    except torch.OutOfMemoryError:
        raise
    except (NotImplementedError, *FAULTS):
        return False
    return found.keys() == wanted.keys() and all(_is_close(found[name], x) for name, x in wanted.items())
