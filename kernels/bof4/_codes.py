"""Device functions that read a BOF4 matrix.

Codes are read as int32 words of eight, and scales and outliers' values as the int16 bits of bf16. `outliers` is
(Starts, Columns, Values, the length of the last two).
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Eight weights from a word of codes ($8), their scale twice ($9), and the levels' low ($10-13) and high bytes ($14-17).
# Four codes at a time select four bytes, among eight levels and among the other eight. From there on, weights stay in
# pairs, as the tensor cores take them.
_FOUR = """
prmt.b32 a, $10, $11, within; prmt.b32 b, $12, $13, within; prmt.b32 low, a, b, half;
prmt.b32 a, $14, $15, within; prmt.b32 b, $16, $17, within; prmt.b32 high, a, b, half;
prmt.b32 a, low, high, 0x5140; fma.rn.TYPEx2 a, a, $9, zero; mov.b32 {{${0}, ${1}}}, a;
prmt.b32 b, low, high, 0x7362; fma.rn.TYPEx2 b, b, $9, zero; mov.b32 {{${2}, ${3}}}, b;
"""
LOOK_UP = (
    "{ .reg .b32 within, half, a, b, low, high, zero; mov.b32 zero, 0x80008000;"
    "and.b32 within, $8, 0x77777777; shr.u32 half, $8, 1; lop3.b32 half, half, 0x44444444, 0x32103210, 0xea;"
    f"{_FOUR.format(0, 1, 2, 3)} shr.u32 within, within, 16; shr.u32 half, half, 16; {_FOUR.format(4, 5, 6, 7)} }}"
)
_BF16, _FP16 = (tl.constexpr(LOOK_UP.replace("TYPE", name)) for name in ("bf16", "f16"))
_OPERANDS, _RESULTS = tl.constexpr(",".join(["=h"] * 8 + ["r"] * 10)), tl.constexpr((tl.int16,) * 8)


@triton.jit
def from_bf16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def bf16_bits(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest, ties to even. The interpreter's own cast does not."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def _four_levels(Levels: tl.tensor, dtype: tl.constexpr) -> tuple:
    """Four levels, with their low bytes in one word and their high bytes in another."""
    low, high = 0, 0
    for i in tl.static_range(4):
        bits = tl.load(Levels + i).to(dtype).to(tl.int16, bitcast=True).to(tl.int32)
        low, high = low | ((bits & 255) << (8 * i)), high | (((bits >> 8) & 255) << (8 * i))
    return low, high


@triton.jit
def load_table(Levels: tl.tensor, dtype: tl.constexpr) -> tuple:
    """16-bit levels fit in eight registers. Those in fp32 stay in memory, for L1 to serve."""
    levels = Levels.to(tl.pointer_type(tl.float32))
    if dtype == tl.float32 or _INTERPRETED:
        return (levels,)
    else:
        a, b = _four_levels(levels, dtype), _four_levels(levels + 4, dtype)
        c, d = _four_levels(levels + 8, dtype), _four_levels(levels + 12, dtype)
        return a[0], b[0], c[0], d[0], a[1], b[1], c[1], d[1]


@triton.jit
def decode(table: tl.tuple, words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each word's eight weights, along three more axes of size 2. `scales` are the bits of bf16."""
    scale = from_bf16(scales).to(dtype)
    if dtype == tl.float32 or _INTERPRETED:  # which runs no PTX
        w = ()  # type: tuple
        for i in tl.static_range(8):
            w += (tl.load(table[0] + ((words >> (4 * i)) & 15)).to(dtype) * scale,)
    else:
        bits = scales if dtype == tl.bfloat16 else scale.to(tl.int16, bitcast=True)
        operands = (words, (bits.to(tl.int32) & 0xFFFF) * 0x10001) + table  # noqa: RUF005
        ptx: tl.constexpr = _BF16 if dtype == tl.bfloat16 else _FP16
        w = tl.inline_asm_elementwise(ptx, _OPERANDS, operands, _RESULTS, is_pure=True, pack=1)
    even, odd = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6])), tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    return tl.join(even, odd).to(dtype, bitcast=True)


@triton.jit
def load_if(pointers: tl.tensor, mask: tl.tensor, ALWAYS: tl.constexpr) -> tl.tensor:
    if ALWAYS:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask=mask, other=0)


@triton.jit
def outlier_range(outliers: tl.tuple, row: tl.tensor) -> tuple:
    """Within the arrays, whatever the indices hold."""
    return tl.maximum(tl.load(outliers[0] + row), 0), tl.minimum(tl.load(outliers[0] + row + 1), outliers[3])


@triton.jit
def load_outliers(outliers: tl.tuple, entry: tl.tensor, end: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    """The outliers' columns, their values, and which of them exist."""
    column = tl.load(outliers[1] + entry, mask=entry < end, other=-1)
    value = from_bf16(tl.load(outliers[2].to(tl.pointer_type(tl.int16)) + entry, mask=entry < end, other=0))
    return column, value, (column >= 0) & (column < COLUMNS)


@triton.jit
def scaled(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """x times column scales, in its own dtype."""
    if x.dtype == tl.bfloat16:
        return x * bits.to(tl.bfloat16, bitcast=True)
    else:
        return (x.to(tl.float32) * from_bf16(bits)).to(x.dtype)


@triton.constexpr_function
def _power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


@triton.jit
def find_share(Ends: tl.tensor, tile: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """Each expert's rows of input are cut into tiles of ROWS. This tile's expert, its first row, and the share's end.

    A tile past the last gets no rows. All stay within `count`, whatever Ends holds.
    """
    e = tl.arange(0, _power_of_2(EXPERTS))
    ends = tl.minimum(tl.load(Ends + e, mask=e < EXPERTS, other=0), count)
    starts = tl.maximum(tl.load(Ends + e - 1, mask=(e > 0) & (e < EXPERTS), other=0), 0)
    tiles = tl.cdiv(tl.maximum(ends - tl.minimum(starts, count), 0), ROWS)
    place = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (place >= 0) & (place < tiles)
    expert = tl.sum(tl.where(own, e, 0), 0).to(tl.int64)
    return expert, tl.sum(tl.where(own, starts + place * ROWS, 0), 0), tl.sum(tl.where(own, ends, 0), 0)
