"""Products of many rows with a stack of experts, and their input gradient, from the codes. Each is one launch."""

import triton
import triton.language as tl

from centrifuge.kernels.bof4._codes import decode, find_share, from_bf16, load_outliers, load_table, outlier_range


@triton.jit
def _first_from(outliers: tl.tuple, low: tl.tensor, high: tl.tensor, column: tl.tensor) -> tl.tensor:
    """For each row, its first entry at or after `column`. Rows have few, so it counts them, eight at a time."""
    found = low
    for done in range(0, tl.max(high - low, 0), 8):
        entry = low[:, None] + done + tl.arange(0, 8)[None, :]
        at = tl.load(outliers[1] + entry, mask=entry < high[:, None], other=2**31 - 1)
        found += tl.sum((at < column).to(tl.int32), 1)
    return found


@triton.jit
def _weights(
    matrix: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    dtype: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[TILE, TILE] of these rows from column `start` on, with their outliers and without column scales."""
    codes, scales, table, outliers = matrix
    word = start // 8 + tl.arange(0, TILE // 8)[None, :]
    real = word < BLOCKS * BLOCK // 8
    words = tl.load(codes + row[:, None] * (BLOCKS * BLOCK // 8) + word, mask=real, other=0)
    bits = tl.load(scales + row[:, None] * BLOCKS + word // (BLOCK // 8), mask=real, other=0)
    weights = tl.reshape(decode(table, words, bits, dtype), [TILE, TILE])
    first, end = outlier_range(outliers, row)
    entry = _first_from(outliers, first, end, start)
    at, value, found = load_outliers(outliers, entry, end, COLUMNS)
    while tl.max((found & (at < start + TILE)).to(tl.int32), 0) > 0:
        weights = tl.where(at[:, None] == start + tl.arange(0, TILE)[None, :], value.to(dtype)[:, None], weights)
        entry += 1
        at, value, found = load_outliers(outliers, entry, end, COLUMNS)
    return weights


@triton.jit(do_not_specialize=["entries", "count"])
def multiply_shares(
    X: tl.tensor,
    Y: tl.tensor,
    Ends: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Levels: tl.tensor,
    Starts: tl.tensor,
    Columns: tl.tensor,
    Values: tl.tensor,
    Factors: tl.tensor,
    entries: int,
    count: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Y = X W^T for each expert's W [ROWS, COLUMNS] and its share of X; or Y = X W if TRANSPOSED.

    A program takes COUNT rows of one share and TILE columns of Y, and decodes one square of weights at a time.
    Programs that read the same rows of X are neighbours, so that L2 serves them.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    DEPTH: tl.constexpr = ROWS if TRANSPOSED else COLUMNS
    WIDTH: tl.constexpr = COLUMNS if TRANSPOSED else ROWS
    across = tl.cdiv(WIDTH, TILE)
    expert, first_m, end = find_share(Ends, tl.program_id(0) // across, count, EXPERTS, COUNT)
    if first_m >= end:
        return
    first_n, lane, m = tl.program_id(0) % across * TILE, tl.arange(0, TILE), first_m + tl.arange(0, COUNT)
    codes, scales = Codes.to(tl.pointer_type(tl.int32)), Scales.to(tl.pointer_type(tl.int16))
    matrix = codes, scales, load_table(Levels, dtype), (Starts, Columns, Values, entries)
    factors = Factors.to(tl.pointer_type(tl.int16)) + expert * COLUMNS
    x_rows = X + tl.minimum(m, end - 1).to(tl.int64)[:, None] * DEPTH
    total = tl.zeros([COUNT, TILE], tl.float32)
    for step in range(0, DEPTH, TILE):
        x = tl.load(x_rows + step + lane[None, :], mask=(step + lane < DEPTH)[None, :], other=0.0)
        row = expert * ROWS + tl.minimum((step if TRANSPOSED else first_n) + lane, ROWS - 1)
        start = first_n if TRANSPOSED else step
        weights = _weights(matrix, row, start, dtype, COLUMNS, BLOCKS, BLOCK, TILE)
        if SCALED:
            factor = from_bf16(tl.load(factors + start + lane, mask=start + lane < COLUMNS, other=0))
            weights = (weights * factor[None, :]).to(dtype)
        total = tl.dot(x, weights if TRANSPOSED else tl.trans(weights), total, input_precision=PRECISION)
    places = Y + m.to(tl.int64)[:, None] * WIDTH + first_n + lane[None, :]
    tl.store(places, total.to(dtype), mask=(m < end)[:, None] & (first_n + lane < WIDTH)[None, :])
