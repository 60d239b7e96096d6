"""Y = X W^T + bias from the codes, and W itself. Each is one launch, outliers included."""

import triton
import triton.language as tl

from centrifuge.kernels.bof4._codes import (
    bf16_bits,
    decode,
    find_share,
    from_bf16,
    load_if,
    load_outliers,
    load_table,
    outlier_range,
    scaled,
)

# The columns of a product that lie side by side in one thread. With the wrong number, weights are shuffled for nothing.
_RUN = tl.constexpr(4 if triton.__version__.startswith(("3.6.", "3.7.")) else 2)


@triton.jit
def _load_codes(
    Codes: tl.tensor,
    Scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    HALF: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple:
    """Four words and their scale, each [lines, 4]: the first or second HALF of each 64 columns from `start` on."""
    j, lane = tl.arange(0, 16)[None, :], tl.arange(0, 4)[None, :]
    word = start // 8 + HALF * 4 + (j // 4 * 8 + j % 4)
    codes = Codes.to(tl.pointer_type(tl.int32)) + row * (BLOCKS * BLOCK // 8)
    words = load_if(codes + word, word < BLOCKS * BLOCK // 8, WHOLE)
    block = start // 64 + lane if BLOCK == 64 else (start + lane * 64 + HALF * 32) // BLOCK
    scales = load_if(Scales.to(tl.pointer_type(tl.int16)) + row * BLOCKS + block, block < BLOCKS, WHOLE)
    even, odd = tl.split(tl.reshape(words, [row.shape[0], 4, 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d, scales


@triton.jit(do_not_specialize=["entries", "rows", "count", "group"])
def multiply(
    X: tl.tensor,
    Y: tl.tensor,
    Bias: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Levels: tl.tensor,
    Starts: tl.tensor,
    Columns: tl.tensor,
    Values: tl.tensor,
    Factors: tl.tensor,
    entries: int,
    rows: int,
    count: int,
    group: int,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BIASED: tl.constexpr,
    SCALED: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    COUNT: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """X is [count, COLUMNS] and Y is [count, rows], both contiguous.

    If SCALED, each `group` rows of weights have a row of column scales in Factors, which multiply X. With EXPERTS,
    the weights are a stack of that many matrices, and Bias holds the row of X at which each one's share ends.

    A program takes 16 rows of weights for COUNT rows of X, and all columns, so no sum crosses programs. Each of its
    PARTS warps takes 256 columns at a time, so that few rows still fill a GPU. The weights are the tall operand of
    the tensor cores, which pad X to 8 rows at no cost in a kernel that waits for memory.

    Lane (g, t) of a warp holds 64 columns of rows g and g + 8 of the weights, and the same columns of row g of X.
    That is where the tensor cores want them, as the order of a sum is free. So the reshapes move nothing, and neither
    operand passes through shared memory.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    WHOLE: tl.constexpr = COLUMNS % (256 * PARTS) == 0
    if EXPERTS:
        panels = tl.cdiv(rows, 16)
        expert, first_m, count = find_share(Bias, tl.program_id(0) // panels, count, EXPERTS, COUNT)
        if first_m >= count:
            return
        first_row = (tl.program_id(0) % panels).to(tl.int64) * 16
        Codes += expert * rows * (BLOCKS * BLOCK // 2)
        Scales += expert * rows * (BLOCKS * 2)
        Starts += expert * rows
    else:
        tiles = tl.cdiv(count, COUNT)
        first_row, first_m = (tl.program_id(0) // tiles).to(tl.int64) * 16, tl.program_id(0) % tiles * COUNT
        expert = (tl.program_id(0) // tiles * 16 // group).to(tl.int64)
    outliers, factors = (Starts, Columns, Values, entries), Factors.to(tl.pointer_type(tl.int16)) + expert * COLUMNS
    line, table = tl.arange(0, 8 * PARTS)[:, None], load_table(Levels, dtype)
    rows_of_lane = tl.minimum(first_row + line % 8, rows - 1), tl.minimum(first_row + line % 8 + 8, rows - 1)
    x_line = tl.arange(0, COUNT * PARTS)[:, None]
    x_rows = X + tl.minimum(first_m + x_line // (8 * PARTS) * 8 + x_line % 8, count - 1).to(tl.int64) * COLUMNS
    total = tl.zeros([PARTS, 16, COUNT], tl.float32)
    for step in range(0, COLUMNS, 256 * PARTS):
        for half in tl.static_range(2):
            start = step + line // 8 * 256
            upper = _load_codes(Codes, Scales, rows_of_lane[0], start, half, BLOCKS, BLOCK, WHOLE)
            lower = _load_codes(Codes, Scales, rows_of_lane[1], start, half, BLOCKS, BLOCK, WHOLE)
            for word in tl.static_range(4):
                k = tl.arange(0, 32)[None, :]
                column = step + x_line // 8 % PARTS * 256 + (half * 32 + word * 8) + (k // 8 * 64 + k % 8)
                x = load_if(x_rows + column, column < COLUMNS, WHOLE)
                if SCALED:
                    x = scaled(x, load_if(factors + column, column < COLUMNS, WHOLE))
                x = tl.permute(tl.reshape(x, [COUNT // 8, PARTS, 8, 4, 8 // _RUN, _RUN]), [1, 4, 3, 5, 0, 2])
                weights = tl.join(
                    decode(table, upper[word], upper[4], dtype), decode(table, lower[word], lower[4], dtype)
                )
                weights = tl.permute(tl.reshape(weights, [PARTS, 8, 4, 8 // _RUN, _RUN, 2]), [0, 5, 1, 3, 2, 4])
                weights, x = tl.reshape(weights, [PARTS, 16, 32]), tl.reshape(x, [PARTS, 32, COUNT])
                total = tl.dot(weights, x, total, input_precision=PRECISION)
    y, wanted, m = tl.sum(total, 0), first_row + tl.arange(0, 16), first_m + tl.arange(0, COUNT)
    row, x_rows = tl.minimum(wanted, rows - 1), X + m.to(tl.int64) * COLUMNS

    AT_ONCE: tl.constexpr = 4
    first, end = outlier_range(outliers, row)
    for done in range(0, tl.max(end - first, 0), AT_ONCE):
        entry = first[:, None] + done + tl.arange(0, AT_ONCE)[None, :]
        at, value, real = load_outliers(outliers, entry, end[:, None], COLUMNS)
        if SCALED:
            value *= from_bf16(tl.load(factors + at, mask=real, other=0))
        met = tl.load(
            x_rows[None, None, :] + at[:, :, None], mask=real[:, :, None] & (m < count)[None, None, :], other=0.0
        )
        y += tl.sum(value[:, :, None] * met.to(tl.float32), 1)
    if BIASED:
        y += tl.load(Bias + row).to(tl.float32)[:, None]
    tl.store(
        Y + m[None, :].to(tl.int64) * rows + wanted[:, None],
        y.to(dtype),
        mask=(wanted < rows)[:, None] & (m < count)[None, :],
    )


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        tl.store(pointers, bf16_bits(x).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["entries", "group"])
def dequantize(
    Out: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Levels: tl.tensor,
    Starts: tl.tensor,
    Columns: tl.tensor,
    Values: tl.tensor,
    Factors: tl.tensor,
    entries: int,
    group: int,
    SCALED: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A program writes one row of Out, and then its outliers. Levels are in fp32, so a weight is rounded once."""
    row, outliers = tl.program_id(0).to(tl.int64), (Starts, Columns, Values, entries)
    levels_at = Levels.to(tl.pointer_type(tl.float32))
    factors = Factors.to(tl.pointer_type(tl.int16)) + row // group * COLUMNS
    for start in range(0, BLOCKS * (BLOCK // 8), WORDS):
        word = start + tl.arange(0, WORDS)
        real = word < BLOCKS * (BLOCK // 8)
        words = tl.load(Codes.to(tl.pointer_type(tl.int32)) + row * (BLOCKS * (BLOCK // 8)) + word, mask=real, other=0)
        scales = tl.load(Scales.to(tl.pointer_type(tl.int16)) + row * BLOCKS + word // (BLOCK // 8), mask=real, other=0)
        levels = tl.load(levels_at + ((words[:, None] >> (4 * tl.arange(0, 8))[None, :]) & 15))
        column = word[:, None] * 8 + tl.arange(0, 8)[None, :]
        weights = levels * from_bf16(scales)[:, None]
        if SCALED:
            weights *= from_bf16(tl.load(factors + column, mask=column < COLUMNS, other=0))
        _store(Out + row * COLUMNS + column, weights, column < COLUMNS)
    tl.debug_barrier()
    first, end = outlier_range(outliers, row)
    for start in range(first, end, 32):
        at, value, real = load_outliers(outliers, start + tl.arange(0, 32), end, COLUMNS)
        if SCALED:
            value *= from_bf16(tl.load(factors + at, mask=real, other=0))
        _store(Out + row * COLUMNS + at, value, real)
