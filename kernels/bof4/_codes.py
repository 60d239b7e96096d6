"""Device functions that read a BOF4 matrix.

Codes come as int32 words of eight, and scales and outliers' values as the int16 bits of bf16. `outliers` is
(Starts, Columns, Values, the length of the last two).
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def from_bf16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def bf16_bits(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest, ties to even. The interpreter's own cast does not."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """PTX's prmt: byte i of the result is the byte of (high, low) that nibble i of the selector names."""
    if _INTERPRETED:
        out = selector * 0
        for i in tl.static_range(4):
            pick = (selector >> (4 * i)) & 15
            byte = (tl.where((pick & 4) == 0, low, high) >> (8 * (pick & 3))) & 255
            out |= tl.where(pick < 8, byte, (byte >> 7) * 255) << (8 * i)
        return out
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], dtype=tl.int32, is_pure=True, pack=1
        )


@triton.jit
def _four_levels(Levels: tl.tensor, dtype: tl.constexpr) -> tuple:
    """Their low bytes in one word, and their high bytes in another."""
    low, high = 0, 0
    for i in tl.static_range(4):
        bits = tl.load(Levels + i).to(dtype).to(tl.int16, bitcast=True).to(tl.int32)
        low, high = low | ((bits & 255) << (8 * i)), high | (((bits >> 8) & 255) << (8 * i))
    return low, high


@triton.jit
def load_table(Levels: tl.tensor, dtype: tl.constexpr) -> tuple:
    """16-bit levels fit in eight registers. Those in fp32 stay in memory, for L1 to serve."""
    if dtype == tl.float32:
        return (Levels,)
    else:
        a, b = _four_levels(Levels, dtype), _four_levels(Levels + 4, dtype)
        return a, b, _four_levels(Levels + 8, dtype), _four_levels(Levels + 12, dtype)


@triton.jit
def _look_up(table: tl.tuple, codes: tl.tensor, dtype: tl.constexpr) -> tuple:
    """The levels of the low four codes: eight byte permutations, and no access to memory."""
    within, half, zero = codes & 0x7777, ((codes >> 1) & 0x4444) | 0x3210, tl.zeros_like(codes)
    a, b, c, d = table
    low = _permute(_permute(a[0] + zero, b[0] + zero, within), _permute(c[0] + zero, d[0] + zero, within), half)
    high = _permute(_permute(a[1] + zero, b[1] + zero, within), _permute(c[1] + zero, d[1] + zero, within), half)
    first, second = _permute(low, high, zero + 0x5140), _permute(low, high, zero + 0x7362)
    return _half(first, dtype), _half(first >> 16, dtype), _half(second, dtype), _half(second >> 16, dtype)


@triton.jit
def _half(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def decode(table: tl.tuple, words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[rows, n] words to [rows, n, 8] levels."""
    if dtype == tl.float32:
        return tl.load(table[0] + ((words[:, :, None] >> (4 * tl.arange(0, 8))[None, None, :]) & 15))
    else:
        a, b = _look_up(table, words, dtype), _look_up(table, words >> 16, dtype)
        even = tl.join(tl.join(a[0], b[0]), tl.join(a[2], b[2]))
        odd = tl.join(tl.join(a[1], b[1]), tl.join(a[3], b[3]))
        return tl.reshape(tl.join(even, odd), [words.shape[0], words.shape[1], 8])


@triton.jit
def load_words(
    Codes: tl.tensor, Scales: tl.tensor, row: tl.tensor, word: tl.tensor, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    """[rows, words] of codes, and the scale of each, which is 0 past the end. The rows must exist, and be int64."""
    real = (word < BLOCKS * (BLOCK // 8))[None, :]
    words = tl.load(Codes + row[:, None] * (BLOCKS * (BLOCK // 8)) + word[None, :], mask=real, other=0)
    scales = tl.load(Scales + row[:, None] * BLOCKS + (word // (BLOCK // 8))[None, :], mask=real, other=0)
    return words, from_bf16(scales)


@triton.jit
def outlier_range(outliers: tl.tuple, row: tl.tensor) -> tuple:
    """Within the arrays, whatever the indices hold."""
    return tl.maximum(tl.load(outliers[0] + row), 0), tl.minimum(tl.load(outliers[0] + row + 1), outliers[3])


@triton.jit
def load_outliers(outliers: tl.tuple, entry: tl.tensor, end: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    """Their columns, their values, and which of them exist."""
    column = tl.load(outliers[1] + entry, mask=entry < end, other=-1)
    value = from_bf16(tl.load(outliers[2] + entry, mask=entry < end, other=0))
    return column, value, (column >= 0) & (column < COLUMNS)
