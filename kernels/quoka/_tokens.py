"""Device functions that find a chunk's tokens. `Plan` in centrifuge/_quoka/planning.py says where they lie.

A `layout` is (Table, its width times 16, as Triton would else compile anew for some widths). PAGE is 0 with no
table, -1 with a table of real tokens, and else the page size. Strides are those of [outer, heads, rows, dim], and
offsets are 64-bit.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**31))


@triton.jit
def load_chunk(Chunks: tl.tensor, index: tl.tensor) -> tuple:
    """sequence, past, count, keep, shift."""
    row = Chunks + index.to(tl.int64) * 5
    return tl.load(row).to(tl.int64), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)


@triton.jit
def key_rows(layout: tl.tuple, sequence: tl.tensor, position: tl.tensor, real: tl.tensor, PAGE: tl.constexpr) -> tuple:
    """The outer index and the row of each position."""
    if PAGE == 0:
        return sequence, position.to(tl.int64)
    elif PAGE < 0:
        return sequence, tl.load(layout[0] + sequence * (layout[1] // 16) + position, mask=real, other=0).to(tl.int64)
    else:
        page = tl.load(layout[0] + sequence * (layout[1] // 16) + position // PAGE, mask=real, other=0)
        return page.to(tl.int64), (position % PAGE).to(tl.int64)


@triton.jit
def query_rows(
    layout: tl.tuple, sequence: tl.tensor, position: tl.tensor, shift: tl.tensor, real: tl.tensor, PAGE: tl.constexpr
) -> tuple:
    if PAGE > 0:
        return sequence * 0, position.to(tl.int64) + shift
    else:
        outer, row = key_rows(layout, sequence, position, real, PAGE)
        return outer, row + shift


@triton.jit
def pointers(X: tl.tensor, strides: tl.tuple, rows: tl.tuple, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    starts = X + (rows[0] * strides[0] + head.to(tl.int64) * strides[1] + rows[1] * strides[2])
    return starts[:, None] + (column.to(tl.int64) * strides[3])[None, :]


@triton.jit
def load_rows(
    X: tl.tensor,
    strides: tl.tuple,
    rows: tl.tuple,
    head: tl.tensor,
    real: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """[len(real), PADDED]: zeros past DIM, and in the rows that are not real."""
    column = tl.arange(0, PADDED)
    return tl.load(pointers(X, strides, rows, head, column), mask=real[:, None] & (column < DIM)[None, :], other=0.0)


@triton.jit
def rank_of(x: tl.tensor) -> tl.tensor:
    """An int32 above LOWEST that sorts as the float does. It orders NaN too, so a choice is always whole."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def float_of(rank: tl.tensor) -> tl.tensor:
    """Inverse of `rank_of`."""
    return tl.where(rank < 0, -rank | LOWEST, rank).to(tl.float32, bitcast=True)
