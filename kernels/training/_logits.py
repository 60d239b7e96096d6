"""Cross-entropy on a tile of logits. Arguments are as in centrifuge/_training/ops/logits_reference.py.

Both kernels are bound by memory, so a program streams one row, reading each element once. The GEMMs
around them stay with cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from centrifuge.kernels._launcher import Launcher, launcher

_BLOCK, _WARPS = 2048, 8


@triton.jit
def _transformed(z: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tuple:
    """The logits, and their slope in z."""
    x = z.to(tl.float32) * scale
    if CAPPED:
        squashed = 1 - 2 / (tl.exp(tl.minimum(2 * x, 40.0, propagate_nan=tl.PropagateNan.ALL)) + 1)
        return cap * squashed, scale * cap * (1 - squashed * squashed)
    else:
        return x, scale


@triton.jit(do_not_specialize=["rows", "vectors"])
def logits_statistics(
    Z: tl.tensor,
    Targets: tl.tensor,
    Found: tl.tensor,
    rows: int,
    vectors: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Found [3, rows] = log sum exp(x), x[target] and sum softmax(x) x of Z [rows, columns], by online softmax.

    A row has `vectors` times VECTOR columns, which tells the compiler that it may load as many at once.
    """
    row, columns = tl.program_id(0).to(tl.int64), vectors * VECTOR
    z, target = Z + row * columns, tl.load(Targets + row)
    peak = tl.full([], -1e30, tl.float32)  # finite, so that a row of -inf makes no NaN
    mass = tl.zeros([BLOCK], tl.float32)
    moment = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x, _ = _transformed(tl.load(z + column, mask=column < columns, other=0.0), scale, cap, CAPPED)
        x = tl.where(column < columns, x, float("-inf"))
        top = tl.maximum(peak, tl.max(x, 0))
        p, decay = tl.exp(x - top), tl.exp(peak - top)
        peak, mass, moment = top, mass * decay + p, moment * decay + p * tl.where(p == 0, 0.0, x)

    total = tl.sum(mass, 0)
    divisor = tl.where(total == 0, 1.0, total)
    chosen, _ = _transformed(
        tl.load(z + target, mask=(target >= 0) & (target < columns), other=0.0), scale, cap, CAPPED
    )
    tl.store(Found + row, tl.where(total == 0, float("-inf"), peak + tl.log(divisor)))
    tl.store(Found + row + rows, chosen)
    tl.store(Found + row + rows + rows, tl.sum(moment, 0) / divisor)


@triton.jit(do_not_specialize=["vectors"])
def logits_gradient(
    Z: tl.tensor,
    Targets: tl.tensor,
    Lse: tl.tensor,
    Weight: tl.tensor,
    vectors: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Z [rows, columns] = weight (exp(x - lse) - onehot(target)) dx/dz, in place."""
    row, columns = tl.program_id(0).to(tl.int64), vectors * VECTOR
    z, target, lse, weight = Z + row * columns, tl.load(Targets + row), tl.load(Lse + row), tl.load(Weight + row)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x, slope = _transformed(tl.load(z + column, mask=column < columns, other=0.0), scale, cap, CAPPED)
        p = tl.exp(tl.where(column < columns, x - lse, 0.0))
        dz = (p - (column == target).to(tl.float32)) * (weight * slope)
        tl.store(z + column, dz.to(Z.dtype.element_ty), mask=column < columns)


def _launcher(kernel: triton.JITFunction, z: Tensor, cap: float | None) -> tuple[Launcher, int]:
    vector = 1 if z.shape[1] % 8 else 8
    launch = launcher(kernel, CAPPED=cap is not None, VECTOR=vector, BLOCK=_BLOCK, num_warps=_WARPS)
    return launch, z.shape[1] // vector


def statistics(z: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    (launch, vectors), rows = _launcher(logits_statistics, z, cap), z.shape[0]
    found = z.new_empty(3, rows, dtype=torch.float32)
    launch(rows, (z, targets, found), rows, vectors, float(scale), float(cap or 0))
    return found


def gradient(z: Tensor, targets: Tensor, lse: Tensor, weight: Tensor, scale: float, cap: float | None) -> None:
    launch, vectors = _launcher(logits_gradient, z, cap)
    launch(z.shape[0], (z, targets, lse, weight), vectors, float(scale), float(cap or 0))
