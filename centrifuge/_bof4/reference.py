"""BOF4 weights in plain PyTorch. The kernels must agree with it; docs/formats.md describes the tensors."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ZERO = 7  # the code of the level 0
CROWD = 8  # a block in which more than one weight in this many is an outlier has none


class Packed(NamedTuple):
    """A matrix [rows, columns], or a stack of them. Floats are held as their bits, which no cast of a model touches."""

    codes: Tensor  # uint8 [rows, blocks, block / 2]; the even column is the low nibble
    scales: Tensor  # uint8 [rows, blocks, 2], bf16
    levels: Tensor  # int32 [16], fp32
    outlier_starts: Tensor  # int32 [rows + 1]
    outlier_columns: Tensor  # int32 [n], n >= 1
    outlier_values: Tensor  # uint8 [n, 2], bf16
    column_scales: Tensor | None = None  # uint8 [groups, columns, 2], bf16; the rows fall evenly into the groups

    def tensors(self) -> list[Tensor]:
        return [x for x in self if x is not None]

    def named(self) -> dict[str, Tensor]:
        return dict(zip(self._fields, self.tensors(), strict=False))

    @property
    def groups(self) -> int:
        return 1 if self.column_scales is None else len(self.column_scales)


@dataclass(frozen=True)
class Method:
    """How a block becomes a scale and codes."""

    levels: tuple[float, ...]
    block: int
    signed: bool  # the scale keeps the sign of the largest weight
    absolute: bool  # the search judges by absolute error, not squared
    factors: tuple[float, ...]  # of the largest weight: the scales from which the search starts
    quantile: float | None  # OPQ's
    largest: float  # scale

    def threshold(self, count: int) -> float:
        """The size from which a weight is an outlier, in standard deviations, for a block of `count` weights."""
        return math.inf if self.quantile is None else NormalDist().inv_cdf((1 + self.quantile ** (1 / count)) / 2)

    def limits(self, weight: Tensor) -> tuple[float, float, float]:
        """For a kernel: the thresholds of a whole block and of a row's last one, and the largest scale."""
        last = weight.shape[1] % self.block or self.block
        return self.threshold(self.block), self.threshold(last), self.largest


@functools.cache
def largest(dtype: torch.dtype) -> float:
    """The greatest bf16 number that is finite in `dtype`."""
    return 65280.0 if dtype == torch.float16 else torch.finfo(torch.bfloat16).max


def to_bits(x: Tensor, limit: float) -> Tensor:
    return x.float().clamp(-limit, limit).bfloat16().contiguous()[..., None].view(torch.uint8)


def from_bits(x: Tensor) -> Tensor:
    return x.view(torch.bfloat16)[..., 0].float()


def in_blocks(x: Tensor, block: int) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))


def pack(codes: Tensor) -> Tensor:
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def nearest(x: Tensor, levels: Tensor) -> Tensor:
    """The lower level wins a tie."""
    return torch.bucketize(x.contiguous(), (levels[1:] + levels[:-1]) / 2)


def over(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y == 0, 0, x / y)


def _outliers(w: Tensor, real: Tensor, method: Method) -> Tensor:
    count = real.sum(-1, keepdim=True)
    z = over(w, w.abs().amax(-1, keepdim=True))  # whose squares neither overflow nor vanish
    deviations = (z - z.sum(-1, keepdim=True) / count) * real
    sigma = (deviations.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    threshold = torch.where(count == method.block, method.threshold(method.block), method.threshold(int(count[-1])))
    found = z.abs() > sigma * threshold
    return found & (CROWD * found.sum(-1, keepdim=True) <= count)


def quantize(weight: Tensor, importance: Tensor, method: Method) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales, and a bool mask of outliers. `importance` [columns] weighs the errors in the search."""
    levels, limit = torch.tensor(method.levels, dtype=torch.float32, device=weight.device), method.largest
    w, real, u = (in_blocks(x, method.block) for x in (weight.float(), torch.ones_like(importance), importance))
    outliers = _outliers(w, real, method)
    w = w.masked_fill(outliers, 0)
    high, low = w.amax(-1, keepdim=True), w.amin(-1, keepdim=True)
    peak = from_bits(to_bits(torch.where(high >= -low, high, low if method.signed else -low), limit))
    x = over(w, peak)

    def judge(fit: Tensor | int, chosen: Tensor) -> tuple[Tensor, Tensor]:
        scale = from_bits(to_bits(fit * peak, limit))
        errors = x - over(scale, peak) * chosen
        return scale, (u * (errors.abs() if method.absolute else errors.square())).sum(-1, keepdim=True)

    best, least = judge(1, levels[nearest(x, levels)])
    for factor in method.factors:
        chosen = levels[nearest(x / factor, levels)]
        fit = over((u * chosen * x).sum(-1, keepdim=True), (u * chosen * chosen).sum(-1, keepdim=True))
        scale, error = judge(fit, chosen)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    codes = pack(nearest(over(w, best), levels))
    return codes, to_bits(best[..., 0], limit), outliers.flatten(1)[:, : weight.shape[1]]


def dequantize(packed: Packed, columns: int, dtype: torch.dtype) -> Tensor:
    """level * scale in fp32, plus the outlier, whose code is that of zero; times the column's scale; then rounded."""
    codes = torch.stack((packed.codes & 15, packed.codes >> 4), -1).flatten(2).int()
    w = (packed.levels.view(torch.float32)[codes] * from_bits(packed.scales)[..., None]).flatten(1)
    entry = torch.arange(len(packed.outlier_columns), device=w.device)
    row = torch.searchsorted(packed.outlier_starts[1:-1], entry, right=True)
    values = from_bits(packed.outlier_values) * (
        (entry >= packed.outlier_starts[0]) & (entry < packed.outlier_starts[-1])
    )
    w.index_put_((row, packed.outlier_columns), values, accumulate=True)
    w = w[:, :columns]
    if packed.column_scales is not None:
        w = (w.unflatten(0, (packed.groups, -1)) * from_bits(packed.column_scales)[:, None]).flatten(0, 1)
    return w.to(dtype).contiguous()


def grouped(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """x [count, in] with a dense stack [experts, out, in]. Expert e takes the rows up to ends[e]; the rest give 0."""
    y, start = x.new_zeros(len(x), stack.shape[1]), 0
    for weight, end in zip(stack, ends.tolist(), strict=True):
        y[start:end], start = x[start:end] @ weight.T, max(start, end)
    return y
