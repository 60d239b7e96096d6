"""Device functions that the attention kernels share.

A program owns a tile of rows (queries, or keys for dk and dv) and streams over the other kind.
Its row of `Lists` has the number of tiles that it sees whole, the number that it sees at all, and then those tiles,
the whole ones first. Query i sees key j if Bounds[0, i] <= j < Bounds[1, i] and i < Ends[j].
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
def stage_of(lists: tl.tensor, MASKED: tl.constexpr) -> tuple:
    """Where the tiles that need no mask lie in a row of Lists, or those that need one."""
    if MASKED:
        return 2 + tl.load(lists), 2 + tl.load(lists + 1)
    else:
        return 2, 2 + tl.load(lists)


@triton.jit
def load_bounds(bounds: tl.tensor, row: tl.tensor, queries: tl.tensor) -> tuple:
    """Rows past the end see nothing."""
    return tl.load(bounds + row, mask=row < queries, other=0), tl.load(
        bounds + queries + row, mask=row < queries, other=0
    )


@triton.jit
def hide(x: tl.tensor, query: tl.tensor, lo: tl.tensor, hi: tl.tensor, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    """-inf where the query does not see the key. The arguments broadcast against x."""
    return tl.where((lo <= key) & (key < hi) & (query < end), x, float("-inf"))
