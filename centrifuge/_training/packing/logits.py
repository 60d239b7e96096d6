"""A linear head on the packed rows, whose logits are needed in the batch's shape.

They may be the largest tensor of a step. So they are computed and expanded for a slice of the vocabulary at a time, and
so is their gradient. The packed rows' logits then never exist beside the batch's.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime.inputs import autocast_inputs, without_autocast
from centrifuge._training.packing.rows import Packing

_LEAST_LOGITS = 2**22  # with fewer, the slices would only take time
_SLICES = 32
_ALIGNMENT = 128  # of a slice's width, for the GEMMs


def are_large(head: Any, packing: Packing) -> bool:
    return packing.saves and packing.shape[0] * packing.shape[1] * len(head.weight) >= _LEAST_LOGITS


def _slices(vocabulary: int) -> Iterator[slice]:
    width = _ALIGNMENT * -(-vocabulary // (_SLICES * _ALIGNMENT))
    return (slice(start, start + width) for start in range(0, vocabulary, width))


class _ExpandedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, packing: Packing) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.packing = packing
        logits = x.new_empty(*packing.shape, len(weight))
        for part in _slices(len(weight)):
            logits[..., part] = packing.expand(F.linear(x, weight[part], None if bias is None else bias[part]))
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.packing.refuse_stray(gradient)
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        dx = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) if needs_x else None
        dweight = torch.empty_like(weight) if needs_weight else None
        dbias = weight.new_empty(len(weight)) if needs_bias else None
        with without_autocast(x.device):
            for part in _slices(len(weight)):
                packed = ctx.packing.sum_of_copies(gradient[..., part])[0]
                if dx is not None:
                    dx += packed @ weight[part]
                if dweight is not None:
                    dweight[part] = packed.T @ x[0]
                if dbias is not None:
                    dbias[part] = packed.sum(0)
        return None if dx is None else dx.to(x.dtype), dweight, dbias, None


def expanded_linear(x: Tensor, head: Any, packing: Packing) -> Tensor:
    """`packing.expand(head(x), checked=True)`, for an `nn.Linear`."""
    x, weight, *bias = autocast_inputs(x, head.weight, *([] if head.bias is None else [head.bias]))
    return _ExpandedLinear.apply(x, weight, bias[0] if bias else None, packing.on(x.device))
