"""Y = X W^T + bias from the codes, and W itself. Each is one launch, outliers included."""

import triton
import triton.language as tl

from centrifuge.kernels.bof4._codes import bf16_bits, decode, load_outliers, load_table, load_words, outlier_range


@triton.jit(do_not_specialize=["count"])
def multiply(
    X: tl.tensor,
    Y: tl.tensor,
    Bias: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Levels: tl.tensor,
    outliers: tl.tuple,
    rows: int,
    count: int,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """X is [count, COLUMNS] and Y is [count, rows], both contiguous.

    A program takes ROWS rows of weights for COUNT rows of X, and all columns, so no sum crosses programs. With
    one row of X the products are in fp32, and meet across threads only at the end. Otherwise the weights are the
    tall operand of the tensor cores, which pad X to 16 rows at no cost in a kernel that waits for memory.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    tiles = tl.cdiv(count, COUNT)
    wanted = tl.program_id(0).to(tl.int64) // tiles * ROWS + tl.arange(0, ROWS)
    m = tl.program_id(0).to(tl.int64) % tiles * COUNT + tl.arange(0, COUNT)
    row, table, x_rows = tl.minimum(wanted, rows - 1), load_table(Levels, dtype), X + m * COLUMNS
    total = tl.zeros([ROWS, WORDS if COUNT == 1 else COUNT], tl.float32)
    for start in range(0, BLOCKS * (BLOCK // 8), WORDS):
        word = start + tl.arange(0, WORDS)
        words, scales = load_words(Codes, Scales, row, word, BLOCKS, BLOCK)
        levels = decode(table, words, dtype)
        if COUNT == 1:
            column = word[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]
            x = tl.load(X + column, mask=column < COLUMNS, other=0.0)
            total += tl.sum(levels.to(tl.float32) * x.to(tl.float32), 2) * scales
        else:
            column = start * 8 + tl.arange(0, 8 * WORDS)[:, None]
            x = tl.load(x_rows[None, :] + column, mask=(column < COLUMNS) & (m < count)[None, :], other=0.0)
            weights = tl.reshape(levels * scales.to(dtype)[:, :, None], [ROWS, 8 * WORDS])
            total = tl.dot(weights, x, total, input_precision="ieee")
    y = tl.sum(total, 1, keep_dims=True) if COUNT == 1 else total

    AT_ONCE: tl.constexpr = 16 if COUNT == 1 else 4
    first, end = outlier_range(outliers, row)
    for done in range(0, tl.max(end - first, 0), AT_ONCE):
        entry = first[:, None] + done + tl.arange(0, AT_ONCE)[None, :]
        at, value, real = load_outliers(outliers, entry, end[:, None], COLUMNS)
        met = tl.load(
            x_rows[None, None, :] + at[:, :, None], mask=real[:, :, None] & (m < count)[None, None, :], other=0.0
        )
        y += tl.sum(value[:, :, None] * met.to(tl.float32), 1)
    if Bias is not None:
        y += tl.load(Bias + row).to(tl.float32)[:, None]
    tl.store(Y + m[None, :] * rows + wanted[:, None], y.to(dtype), mask=(wanted < rows)[:, None] & (m < count)[None, :])


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        tl.store(pointers, bf16_bits(x).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def dequantize(
    Out: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Levels: tl.tensor,
    outliers: tl.tuple,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A program writes one row of Out, and then its outliers. Levels are in fp32, so a weight is rounded once."""
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, BLOCKS * (BLOCK // 8), WORDS):
        word = start + tl.arange(0, WORDS)
        words, scales = load_words(Codes, Scales, row + tl.zeros([1], tl.int64), word, BLOCKS, BLOCK)
        column = word[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]
        _store(
            Out + row * COLUMNS + column, decode((Levels,), words, tl.float32) * scales[:, :, None], column < COLUMNS
        )
    tl.debug_barrier()
    first, end = outlier_range(outliers, row)
    for start in range(first, end, 32):
        at, value, real = load_outliers(outliers, start + tl.arange(0, 32), end, COLUMNS)
        _store(Out + row * COLUMNS + at, value, real)
