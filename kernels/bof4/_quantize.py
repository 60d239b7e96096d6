"""Outliers, the scale search and the codes, with each weight read once."""

import triton
import triton.language as tl

from centrifuge.kernels.bof4._codes import bf16_bits, from_bf16


@triton.jit
def _over(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y == 0, 0.0, tl.div_rn(x, tl.where(y == 0, 1.0, y) + tl.zeros_like(x)))


@triton.jit
def _stored(scale: tl.tensor, largest: float) -> tl.tensor:
    return from_bf16(bf16_bits(tl.minimum(tl.maximum(scale, -largest), largest)))


@triton.jit
def _nearest(x: tl.tensor, Levels: tl.tensor) -> tuple:
    """The code, and its level."""
    below = tl.load(Levels)
    code, level = tl.zeros(x.shape, tl.int32), below + tl.zeros_like(x)
    for i in tl.static_range(1, 16):
        above = tl.load(Levels + i)
        past = x > (below + above) * 0.5
        code, level, below = tl.where(past, i, code), tl.where(past, above, level), above
    return code, level


@triton.jit
def _judge(
    fit: tl.tensor,
    peak: tl.tensor,
    x: tl.tensor,
    chosen: tl.tensor,
    u: tl.tensor,
    largest: float,
    ABSOLUTE: tl.constexpr,
) -> tuple:
    scale = _stored(fit * peak, largest)
    miss = x - _over(scale, peak) * chosen
    return scale, tl.sum(u * (tl.abs(miss) if ABSOLUTE else miss * miss), 1, keep_dims=True)


@triton.jit
def quantize(
    Weight: tl.tensor,
    Importance: tl.tensor,
    Levels: tl.tensor,
    Factors: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Outliers: tl.tensor,
    rows: int,
    columns: int,
    threshold: float,
    last_threshold: float,
    largest: float,
    FACTORS: tl.constexpr,
    SIGNED: tl.constexpr,
    ABSOLUTE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """A program holds TOGETHER blocks in registers, counted through all rows."""
    blocks = tl.cdiv(columns, BLOCK)
    index = tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    row, start = index // blocks, index % blocks * BLOCK
    column = start + tl.arange(0, BLOCK)[None, :]
    real, count = (row < rows) & (column < columns), tl.minimum(columns - start, BLOCK).to(tl.float32)
    w = tl.load(Weight + row * columns + column, mask=real, other=0.0).to(tl.float32)
    u = tl.load(Importance + column, mask=real, other=0.0)

    z = _over(w, tl.max(tl.abs(w), 1, keep_dims=True))
    deviations = tl.where(real, z - tl.sum(z, 1, keep_dims=True) / count, 0.0)
    sigma = tl.sqrt_rn(tl.sum(deviations * deviations, 1, keep_dims=True) / tl.maximum(count - 1, 1.0))
    found = tl.abs(z) / tl.where(count < BLOCK, last_threshold, threshold) > sigma
    found &= 8 * tl.sum(found.to(tl.float32), 1, keep_dims=True) <= count
    tl.store(Outliers + row * columns + column, found.to(tl.uint8), mask=real)
    w = tl.where(found, 0.0, w)

    high, low = tl.max(w, 1, keep_dims=True), tl.min(w, 1, keep_dims=True)
    peak = _stored(tl.where(high >= -low, high, low if SIGNED else -low), largest)
    x = _over(w, peak)
    best, least = _judge(1.0, peak, x, _nearest(x, Levels)[1], u, largest, ABSOLUTE)
    for i in range(FACTORS):
        chosen = _nearest(x * (1 / tl.load(Factors + i)), Levels)[1]
        fit = _over(tl.sum(u * chosen * x, 1, keep_dims=True), tl.sum(u * chosen * chosen, 1, keep_dims=True))
        scale, error = _judge(fit, peak, x, chosen, u, largest, ABSOLUTE)
        best, least = tl.where(error < least, scale, best), tl.minimum(error, least)

    even, odd = tl.split(tl.reshape(_nearest(_over(w, best), Levels)[0], [TOGETHER, BLOCK // 2, 2]))
    tl.store(
        Codes + index * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :],
        (even + 16 * odd).to(tl.uint8),
        mask=row < rows,
    )
    tl.store(Scales + index, bf16_bits(best), mask=row < rows)
