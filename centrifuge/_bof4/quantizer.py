"""Quantizes one matrix, or a stack of them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._bof4 import feedback as bof4_feedback
from centrifuge._bof4 import launching, reference, shards
from centrifuge._bof4.checks import QuantizeVariant
from centrifuge._bof4.methods import method_of
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Method, Packed
from centrifuge._runtime import backends
from centrifuge._runtime.sharding import is_sharded

_OF_USE = 0.1  # the power of a column's mean squared input in its scale. A higher one makes more outliers


def check_weight(weight: Tensor, name: str) -> None:
    if is_sharded(weight):
        raise NotImplementedError(f"{name} is sharded across ranks; quantize before FSDP2, without tensor parallelism")
    if weight.is_meta:
        raise ValueError(f"{name} is offloaded or not loaded; pass quantization_config to from_pretrained instead")
    if weight.dim() not in (2, 3) or not weight.numel() or not weight.is_floating_point() or weight.element_size() < 2:
        raise TypeError(f"{name} must be a matrix of 16 bits or more; got {weight.dtype} {list(weight.shape)}")
    if not torch.stack(weight.aminmax()).float().isfinite().all():
        raise ValueError(f"{name} has NaN or infinite values, so it cannot be quantized; repair or skip this layer")


def _guess_importance(weight: Tensor, search: bool) -> Tensor:
    """How much each column's errors count, where no inputs have been seen.

    A trained layer meets its largest inputs with small weights. So a column that is smaller than the others, by
    more than chance explains, counts for more. On SmolLM2-360M a higher power lowers KL further, but raises the MSE.
    """
    sizes = weight.new_zeros(weight.shape[1], dtype=torch.float32)
    for rows in weight.split(1 + 2**20 // weight.shape[1]) if search else ():
        rows = rows.abs().float()
        sizes += reference.over(rows.new_ones(()), rows.mean(1)).nan_to_num_(0, 0) @ rows
    sizes /= sizes.median()
    return torch.where(sizes < 1 - 5 / len(weight) ** 0.5, sizes.pow(-3).clamp_(max=30), 1)


def _column_sizes(weight: Tensor) -> Tensor:
    """Each column's mean magnitude over the median column's, once rows are balanced too, as by Sinkhorn's steps."""
    magnitudes = weight.abs().float()
    magnitudes /= magnitudes.max()
    sizes = torch.ones_like(magnitudes[0])
    for _ in range(3):
        sizes = (magnitudes @ sizes.reciprocal()).reciprocal_().nan_to_num_(0, 0) @ magnitudes
        sizes = (sizes / sizes.median()).nan_to_num_(1, 1).clamp_(1 / 32, 16)
    return sizes


def _column_scales(weight: Tensor, moments: Tensor | None, limit: float) -> tuple[Tensor, Tensor]:
    """The bits of the column scales, and a guess at how much errors count in the scaled columns.

    A trained layer meets its largest inputs with its smallest columns, which a block's scale would round coarsely.
    The scales are at most 1, so that no input overflows.
    """
    sizes = scales = _column_sizes(weight)
    if moments is not None:
        used = moments.diagonal() / moments.diagonal().median()
        scales = sizes * used.nan_to_num_(1, 1).clamp_(1 / 4, 4096) ** -_OF_USE
    least = weight.abs().amax(0).float() / limit * 1.01
    return reference.to_bits(torch.maximum(scales / scales.max(), least), 1), sizes.reciprocal()


def _blocks(weight: Tensor, importance: Tensor, method: Method, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    variant = QuantizeVariant(weight.dtype, method.block, method.signed, method.absolute, bool(method.factors))
    backend = backends.choose("triton" if backend == "cuda" else backend, weight.device, variant)
    return launching.blocks(weight, importance, method, backend)


@torch.no_grad()
def quantize(weight: Tensor, recipe: Recipe, backend: str, name: str, moments: Tensor | None = None) -> Packed:
    """`moments` is X^T X of the layer's inputs X. With it, the error that is kept small is that of the outputs."""
    check_weight(weight, name)
    weight = weight.float() if weight.dtype == torch.float64 else weight.detach()
    method, bits = method_of(recipe, weight.dtype), None
    with torch.autocast(weight.device.type, enabled=False):
        if recipe.scales_columns:
            bits, importance = _column_scales(weight, moments, method.largest)
            factors = reference.from_bits(bits)
            weight, moments = weight / factors, None if moments is None else (moments * factors).mul_(factors[:, None])
        elif moments is None:
            importance = _guess_importance(weight, recipe.search)
        feedback = None if moments is None else bof4_feedback.Feedback(moments, name)
        importance = importance if feedback is None else feedback.importance
        codes, scales, outliers = _blocks(weight, importance, method, backend)
        levels = importance.new_tensor(method.levels)
        if feedback is not None:
            codes, weight = feedback.round(weight, scales, outliers, levels, method.block)
    rows, columns = outliers.nonzero(as_tuple=True)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(weight) + 1, device=rows.device))
    spare = 0, int(not len(rows))  # loaders take empty tensors for shared ones
    values = reference.to_bits(F.pad(weight[rows, columns], spare), method.largest)
    stored = starts.int(), F.pad(columns, spare).int(), values, None if bits is None else bits[None]
    return Packed(codes, scales, levels.view(torch.int32), *stored)


def quantize_stack(
    stack: Tensor, recipe: Recipe, backend: str, name: str, moments: Callable[[int], Tensor | None] = lambda _: None
) -> Packed:
    """[experts, out, in], one expert at a time."""
    return shards.stack([quantize(x, recipe, backend, f"{name}[{e}]", moments(e)) for e, x in enumerate(stack)])
