"""Products with a stack of experts, each on its share of the rows: dispatch, and the ops that autograd sees."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from centrifuge._bof4 import on_cpu, products, reference, shards, stored
from centrifuge._bof4.checks import ExpertsVariant
from centrifuge._bof4.launching import FUSED_ROWS, INT8
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.storage import check_layout
from centrifuge._runtime import private
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.library import define, is_unobserved


def _on_cpu(x: Tensor, packed: Packed, ends: Tensor, columns: int, transposed: bool, backend: str) -> Tensor:
    """Few rows take one call of the fused kernel. Many go through PyTorch's GEMM, an expert at a time."""
    experts, most = len(ends), FUSED_ROWS[INT8 if backend == INT8 else "cpu"]
    if not transposed and (len(x) <= most or int(ends.diff(prepend=ends[:1] * 0).max()) <= most):
        return on_cpu.grouped(x, packed, ends, backend == INT8)
    y, start = x.new_zeros(len(x), columns if transposed else len(packed.codes) // experts), 0
    for expert, end in enumerate(ends.tolist()):
        if len(rows := x[start:end]):
            own = shards.part(packed, expert, experts).tensors()
            y[start:end] = (
                products.input_gradient(rows, own, columns, backend)
                if transposed
                else products.multiply(rows, own, None, backend)
            )
            start = end
    return y


def _product(x: Tensor, tensors: list[Tensor], ends: Tensor, columns: int, transposed: bool, backend: str) -> Tensor:
    packed, experts = Packed(*tensors), len(ends)
    check_layout(packed, columns, x.device, "a stack of BOF4 experts' ")
    rows, rest = divmod(len(packed.codes), experts)
    fits = not rest and x.shape[1:] == (rows if transposed else columns,)
    if not fits or (packed.column_scales is not None and packed.groups != experts):
        raise ValueError(f"{list(x.shape)} does not fit {experts} experts of {[rows, columns]}")
    if ends.dtype != torch.int32 or ends.device != x.device:
        raise ValueError(f"the shares' ends must be int32 on {x.device}; got {ends.dtype} on {ends.device}")
    chosen = products.choose(backend, x.device, ExpertsVariant.of(packed, columns, x.dtype))
    with without_autocast(x.device):
        if chosen == "reference" or not len(x):
            stack = reference.dequantize(packed, columns, x.dtype).unflatten(0, (experts, -1))
            return reference.grouped(x, stack.mT if transposed else stack, ends)
        if chosen in ("cpu", INT8):
            return _on_cpu(x.contiguous(), packed, ends.contiguous(), columns, transposed, backend)
        from centrifuge.kernels.bof4 import _launch

        return _launch.grouped(x.contiguous(), packed, ends.contiguous(), columns, transposed)


_PRODUCT = define(
    "_bof4_grouped",
    "(Tensor x, Tensor[] packed, Tensor ends, int columns, bool transposed, str backend) -> Tensor",
    _product,
    lambda x, packed, ends, columns, transposed, backend: x.new_empty(
        x.shape[0], columns if transposed else packed[0].shape[0] // ends.shape[0]
    ),
)


class Grouped(torch.autograd.Function):
    """`how` is the op's last arguments. `known` is a list with the output in it, if that is known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, how: tuple[Any, ...], known: list[Tensor], *packed: Tensor) -> Any:
        ctx.save_for_backward(ends, *packed)
        ctx.how = how
        return known[0].detach() if known else _PRODUCT(x, list(packed), ends, *how)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (ends, *packed), (columns, transposed, backend) = ctx.saved_tensors, ctx.how
        how = columns, not transposed, backend
        dx = Grouped.apply(dy, ends, how, [], *packed) if torch.is_grad_enabled() else _PRODUCT(dy, packed, ends, *how)
        return dx, None, None, None, *(None for _ in packed)


def linear(x: Tensor, packed: Packed, ends: Tensor, backend: str) -> Tensor:
    """x is [count, columns], sorted by expert. A filtered backward's tape sees this as one grouped GEMM."""
    if not torch.compiler.is_compiling() and has_torch_function((x,)):
        return handle_torch_function(linear, (x,), x, packed, ends, backend)
    if torch.is_grad_enabled() and x.requires_grad:
        return Grouped.apply(x, ends, (x.shape[1], False, backend), [], *products.operands(packed))
    return (_product if is_unobserved(x) else _PRODUCT)(x, products.operands(packed), ends, x.shape[1], False, backend)


def deal(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the choices [tokens, k] by expert: each row's expert, its place among the choices, and the shares' ends."""
    chosen, order = ids.flatten().sort(stable=True)
    each = torch.arange(experts, device=ids.device, dtype=chosen.dtype)
    return chosen.clamp(max=experts - 1), order, torch.searchsorted(chosen, each, right=True, out_int32=True)


def collect(y: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighed sum, in a fixed order."""
    back = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    return (y[back].unflatten(0, weights.shape) * weights[..., None]).sum(1)


def dense(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """The same product with a small dense stack [experts, out, in], as an adapter's. PyTorch wants whole 16 bytes."""
    rows, columns = (-size % 8 for size in stack.shape[1:])
    padded = F.pad(stack.to(x.dtype), (0, columns, 0, rows)).contiguous()
    return private.grouped_mm(F.pad(x, (0, columns)), padded.mT, offs=ends)[:, : stack.shape[1]]


class TapeHook:
    """All that training knows of BOF4. Its tape sees each call of the two products, whose backward is in `nodes`."""

    product, grouped, nodes = staticmethod(products.linear), staticmethod(linear), (products.Linear, Grouped)
    parameters = stored.Frozen, stored.Trainable  # classes that change no op

    @staticmethod
    def replay(known: Tensor, x: Tensor, packed: Packed, third: Any, backend: str) -> Tensor:
        """`third` is the bias, or the shares' ends."""
        if third is None or third.is_floating_point():
            return products.Linear.apply(x, third, backend, [known], *packed.tensors())
        return Grouped.apply(x, third, (x.shape[1], False, backend), [known], *packed.tensors())
