"""`filtered_linear`, and the backward GEMMs that the replay shares with it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import check_mask, without_autocast
from centrifuge._runtime.library import define
from centrifuge._training.ops.rows import refuse_second_derivative, rows_in_backward, rows_of_mask


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes as long as a launch, even where it does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def linear_gradients(
    dy: Tensor, x: Tensor | None, weight: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx, dweight and dbias, in the forward GEMM's dtype. No `x`: no dweight."""
    with without_autocast(dy.device):
        dx = torch.matmul(dy, _as(weight, dy.dtype)) if needed[0] else None
        dy = dy.flatten(0, -2)
        dweight = None
        if x is not None:  # in the weight's own layout, which spares a copy when it is accumulated
            x = _as(x, dy.dtype).flatten(0, -2)
            dweight = torch.mm(dy.t(), x) if weight.stride(1) == 1 else torch.mm(x.t(), dy).t()
        return dx, dweight, dy.sum(0) if needed[2] else None


def _gradients(
    rows_of: Any, dy: Tensor, x: Any, weight: Tensor, keep: Tensor, backend: str, needed: Any
) -> list[Tensor]:
    """The gradients that are `needed`."""
    rows = rows_of(keep, backend)
    x = None if x is None else rows.gather(x.reshape(*rows.keep.shape, weight.shape[1]))
    dx, *others = linear_gradients(rows.gather(dy.reshape(*rows.keep.shape, len(weight))), x, weight, needed)
    return [
        y
        for y in (None if dx is None else rows.scatter(dx).view(*keep.shape, weight.shape[1]), *others)
        if y is not None
    ]


def _fake(dy: Tensor, _: Any, weight: Tensor, keep: Tensor, __: str, needed: list[bool]) -> list[Tensor]:
    shapes = (*keep.shape, weight.shape[1]), weight.shape, weight.shape[:1]
    return [dy.new_empty(shape) for shape, need in zip(shapes, needed, strict=True) if need]


_GRADIENTS = define(
    "_filtered_linear_gradients",
    "(Tensor dy, Tensor? x, Tensor weight, Tensor keep, str backend, bool[] needed) -> Tensor[]",
    lambda *inputs: [x.contiguous() for x in _gradients(rows_of_mask, *inputs)],
    _fake,
    capturable=False,
)


class _FilteredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, keep: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, keep)
        ctx.backend = backend
        ctx.needed = [each is not None and each.requires_grad for each in (x, weight, bias)]
        return F.linear(x, weight, bias).detach()  # not a view, so that it can be changed in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        inputs: Any = dy, *ctx.saved_tensors, ctx.backend, ctx.needed
        is_traced = torch.compiler.is_compiling()
        found = iter(_GRADIENTS(*inputs) if is_traced else _gradients(rows_in_backward, *inputs))
        return *[next(found) if need else None for need in ctx.needed], None, None


def filtered_linear(x: Tensor, weight: Tensor, bias: Tensor | None, keep: Tensor, *, backend: str = "auto") -> Tensor:
    """`F.linear` with a dense forward, whose backward GEMMs run on the kept rows alone.

    Dropped rows get no gradient, and pass none on.

    Args:
        x: [..., in_features].
        weight: [out_features, in_features].
        bias: [out_features], or None.
        keep: bool, shaped as `x` without its last dimension.
        backend: "auto", "cpu", "triton" or "reference". It gathers the rows; the GEMMs are PyTorch's.
    """
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"x must be [..., in] and weight [out, in]; got {list(x.shape)} and {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {[len(weight)]}; got {list(bias.shape)}")
    if x.is_complex():
        raise TypeError("filtered_linear takes real tensors; split complex ones with torch.view_as_real")
    keep = check_mask("keep", keep, x.shape[:-1]).to(x.device)
    if not torch.compiler.is_compiling():
        backends.check_device(backend, x.device, x.dtype)
    return _FilteredLinear.apply(x, weight, bias, keep, backend)
