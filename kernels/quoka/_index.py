"""The two-bit copy of the keys that decoding scores. centrifuge/_quoka/reference.py defines its layout."""

import triton
import triton.language as tl

from centrifuge.kernels.quoka._dropped import draws
from centrifuge.kernels.quoka._tokens import key_rows, load_chunk, load_rows, rank_of

_KEYS = tl.constexpr(32)


@triton.jit
def _row(
    Index: tl.tensor,
    strides: tl.tuple,
    layout: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    page: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Where a page's index lies. In a paged cache, a block's index lies with the block."""
    outer, row = sequence, page.to(tl.int64)
    if PAGE > 0:
        outer = tl.load(layout[0] + sequence * (layout[1] // 16) + page * _KEYS // PAGE).to(tl.int64)
        row = (page % (PAGE // _KEYS)).to(tl.int64)
    return Index + outer * strides[0] + head.to(tl.int64) * strides[1] + row * strides[2]


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """Rounds to bf16, and back."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def index_keys(
    K: tl.tensor,
    k_strides: tl.tuple,
    Index: tl.tensor,
    index_strides: tl.tuple,
    Spans: tl.tensor,
    layout: tl.tuple,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """Spans [sequences, 2] has the pages to index. SHARES programs take turns at those of one sequence and head."""
    WORDS: tl.constexpr = (DIM + 15) // 16
    sequence, head = (tl.program_id(0) // (SHARES * KV_HEADS)).to(tl.int64), tl.program_id(0) // SHARES % KV_HEADS
    key, word, column = tl.arange(0, _KEYS), tl.arange(0, PADDED // 16), tl.arange(0, PADDED)
    page, end = tl.load(Spans + 2 * sequence) + tl.program_id(0) % SHARES, tl.load(Spans + 2 * sequence + 1)
    while page < end:
        rows = key_rows(layout, sequence, page * _KEYS + key, key >= 0, PAGE)
        k = load_rows(K, k_strides, rows, head, key >= 0, DIM, PADDED).to(tl.float32)
        step = _rounded(tl.max(k, 0) * 0.25 - tl.min(k, 0) * 0.25)
        base = _rounded(tl.min(k, 0) + step * 0.5)
        above, unit = k - base[None, :], step[None, :]
        codes = (
            (above > unit * 0.5).to(tl.int32) + (above > unit * 1.5).to(tl.int32) + (above > unit * 2.5).to(tl.int32)
        )
        words = tl.sum(tl.reshape(codes << (column % 16 * 2)[None, :], [_KEYS, PADDED // 16, 16]), 2)
        target = _row(Index, index_strides, layout, sequence, head, page, PAGE)
        tl.store(target + word[None, :] * _KEYS + key[:, None], words, mask=(word < WORDS)[None, :])
        ranges = step.to(tl.int32, bitcast=True) | ((base.to(tl.int32, bitcast=True) >> 16) & 0xFFFF)
        tl.store(target + WORDS * _KEYS + column, ranges, mask=column < 16 * WORDS)
        page += SHARES


@triton.jit(do_not_specialize=["first", "sinks", "window"])
def score_indexed(
    Index: tl.tensor,
    index_strides: tl.tuple,
    Chunks: tl.tensor,
    layout: tl.tuple,
    Probes: tl.tensor,
    Offsets: tl.tensor,
    Ranks: tl.tensor,
    width: int,
    first: int,
    sinks: int,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    PROBES: tl.constexpr,
    SPAN: tl.constexpr,
    MOST_WEIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Scores keys as `score_keys` does, for chunks of one query. A program takes SPAN keys of one chunk and head.

    The steps go into the probes, so the tensor cores take the codes as they are.
    The draws are added here, as `choose_keys` has only one program for each head of a new token.
    """
    WORDS: tl.constexpr = (DIM + 15) // 16
    COLUMNS: tl.constexpr = max(PROBES, 8)
    spans = tl.cdiv(width, SPAN)
    row, begin = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * SPAN
    sequence, past, _, keep, _ = load_chunk(Chunks, first + row // KV_HEADS)
    if keep == past:
        return
    key, word, column = tl.arange(0, _KEYS), tl.arange(0, PADDED // 16), tl.arange(0, PADDED)
    probe = row * PROBES + tl.arange(0, COLUMNS) % PROBES
    q = tl.load(Probes + probe[None, :] * PADDED + column[:, None]).to(tl.float32) * scale
    offsets = tl.load(Offsets + probe)
    for done in range(0, tl.minimum(SPAN, past - window - begin), _KEYS):
        start = begin + done
        source = _row(Index, index_strides, layout, sequence, row % KV_HEADS, start // _KEYS, PAGE)
        words = tl.load(source + word[None, :] * _KEYS + key[:, None], mask=(word < WORDS)[None, :], other=0)
        ranges = tl.load(source + WORDS * _KEYS + column, mask=column < 16 * WORDS, other=0)
        codes = tl.reshape((words[:, :, None] >> (2 * tl.arange(0, 16))[None, None, :]) & 3, [_KEYS, PADDED])
        weights = (q * (ranges & -65536).to(tl.float32, bitcast=True)[:, None]).to(Probes.dtype.element_ty)
        bases = tl.sum(q * (ranges << 16).to(tl.float32, bitcast=True)[:, None], 0) - offsets
        scores = tl.dot(codes.to(tl.float32).to(weights.dtype), weights, input_precision=PRECISION) + bases[None, :]
        j = start + key - sinks
        priority = tl.max(scores, 1) + draws(start + key, past, MOST_WEIGHT)
        tl.store(Ranks + row * width + j, rank_of(priority), mask=(j >= 0) & (j < past - window - sinks))
