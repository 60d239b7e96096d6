"""Device functions that the attention kernels share.

A program owns a tile of rows (queries, or keys for dk and dv) and streams over the other kind.
Each of its rows has a span in that stream, and spans never move backwards.
"""

import triton
import triton.language as tl


@triton.jit
def load_rows(
    base: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """[ROWS, PADDED] from row `start` on: zeros past DIM and, if MASKED, from row `stop` on."""
    row, column = tl.arange(0, ROWS), tl.arange(0, PADDED)
    pointers = base + tl.cast(start, tl.int64) * STRIDE + (row[:, None] * STRIDE + column[None, :])
    if MASKED:
        return tl.load(pointers, mask=(row < stop - start)[:, None] & (column < DIM)[None, :], other=0.0)
    elif DIM == PADDED:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask=(column < DIM)[None, :], other=0.0)


@triton.jit
def store_rows(
    base: tl.tensor, values: tl.tensor, start: tl.tensor, stop: tl.tensor, stride: tl.tensor, DIM: tl.constexpr
) -> None:
    row, column = tl.arange(0, values.shape[0]), tl.arange(0, values.shape[1])
    pointers = base + tl.cast(start, tl.int64) * stride + (row[:, None] * stride + column[None, :])
    tl.store(pointers, values.to(base.dtype.element_ty), mask=(row < stop - start)[:, None] & (column < DIM)[None, :])


@triton.jit
def load_spans(spans: tl.tensor, start: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Each row's [lo, hi). Rows past the end repeat the last one."""
    row = tl.minimum(start + tl.arange(0, ROWS), count - 1)
    return tl.load(spans + row), tl.load(spans + count + row)


@triton.jit
def stage_bounds(
    spans: tl.tensor, start: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr, STAGE: tl.constexpr
) -> tuple:
    """Cuts what a tile sees in three. All rows see all of stage 1, so only stages 0 and 2 need a mask."""
    last = tl.minimum(start + ROWS, count) - 1
    begin, end = tl.load(spans + start), tl.load(spans + count + last)
    inner_begin = tl.minimum(begin + tl.cdiv(tl.load(spans + last) - begin, STEP) * STEP, end)
    inner_end = inner_begin + tl.maximum(tl.load(spans + count + start) - inner_begin, 0) // STEP * STEP
    if STAGE == 0:
        return begin, inner_begin
    elif STAGE == 1:
        return inner_begin, inner_end
    else:
        return inner_end, end


@triton.jit
def hide(x: tl.tensor, lo: tl.tensor, hi: tl.tensor, start: tl.tensor) -> tl.tensor:
    """-inf outside each row's span, for columns that begin at `start`."""
    column = tl.arange(0, x.shape[1])[None, :]
    return tl.where(((lo - start)[:, None] <= column) & (column < (hi - start)[:, None]), x, float("-inf"))
