"""Attention of a chunk to itself, to the keys that it kept, gathered as they are loaded, and to blocks' means."""

import triton
import triton.language as tl

from centrifuge.kernels._scores import LOG2_E, scores
from centrifuge.kernels.quoka._tokens import key_rows, load_chunk, load_rows, pointers, query_rows


@triton.jit
def _add_keys(state: tl.tuple, s: tl.tensor, v: tl.tensor, PRECISION: tl.constexpr) -> tuple:
    """One step of the online softmax. Its state is each row's peak, mass and weighted sum of values."""
    peak, mass, out = state
    top = tl.maximum(peak, tl.max(s, 1))
    p = tl.exp2(s - top[:, None])
    decay = tl.exp2(peak - top)
    return top, mass * decay + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, out * decay[:, None], input_precision=PRECISION)


@triton.jit(do_not_specialize=["first", "chunks"])
def attend(
    Q: tl.tensor,
    q_strides: tl.tuple,
    K: tl.tensor,
    k_strides: tl.tuple,
    V: tl.tensor,
    v_strides: tl.tuple,
    Out: tl.tensor,
    out_strides: tl.tuple,
    Chunks: tl.tensor,
    layout: tl.tuple,
    Chosen: tl.tensor,
    KeptWeights: tl.tensor,
    Slots: tl.tensor,
    KeyMeans: tl.tensor,
    ValueMeans: tl.tensor,
    MeanWeights: tl.tensor,
    SinkLogits: tl.tensor,
    most_kept: int,
    most_blocks: int,
    first: int,
    chunks: int,
    scale: float,
    softcap: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Out = softmax(scale Q K^T + the log of how many keys each key stands for) V, by online softmax.

    A program takes ROWS (query, head of the group) pairs of one chunk, which has TILES of them. The
    heads of a group share their keys, so a tile spans few queries and little of the causal diagonal, and
    a decode fills one tile. Later chunks start first, as a dense tail is the longest task.
    """
    start, kv_head = tl.program_id(0) % TILES * ROWS, tl.program_id(0) // TILES % KV_HEADS
    index = chunks - 1 - tl.program_id(0) // (TILES * KV_HEADS)
    sequence, past, count, keep, shift = load_chunk(Chunks, first + index)
    if start >= count * GROUP:
        return
    pair = start + tl.arange(0, ROWS)
    query, head, real = pair // GROUP, kv_head * GROUP + pair % GROUP, pair < count * GROUP
    rows = query_rows(layout, sequence, past + query, shift, real, PAGE)
    q = load_rows(Q, q_strides, rows, head, real, DIM, PADDED)
    row = index.to(tl.int64) * KV_HEADS + kv_head
    peak, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if SinkLogits is not None:
        peak, mass = tl.maximum(peak, tl.load(SinkLogits + head) * LOG2_E), mass + 1
    out = tl.zeros([ROWS, VALUE_PADDED], tl.float32)

    # Key i of the chunk is a kept one below `keep`, and from there on one of its own.
    diagonal = keep // STEP * STEP
    end = keep + tl.minimum((start + ROWS - 1) // GROUP + 1, count)
    for masked in tl.static_range(1, -1, -1):  # in the other order, Triton 3.6 waits for each wgmma in turn
        for key in range(diagonal if masked else 0, end if masked else diagonal, STEP):
            i = key + tl.arange(0, STEP)
            present = i < end if masked else tl.full([STEP], True, tl.int1)
            picked = (keep < past) & (i < keep)
            position = tl.where(picked, tl.load(Chosen + row * most_kept + i, mask=picked, other=0), past - keep + i)
            keys = key_rows(layout, sequence, position, present, PAGE)
            k = load_rows(K, k_strides, keys, kv_head, present, DIM, PADDED)
            s, _ = scores(tl.dot(q, tl.trans(k), input_precision=PRECISION), scale, softcap, CAPPED)
            if KeptWeights is not None:
                s += LOG2_E * tl.load(KeptWeights + row * most_kept + i, mask=picked, other=0.0)[None, :]
            if masked:
                s = tl.where(i[None, :] <= (keep + query)[:, None], s, float("-inf"))
            v = load_rows(V, v_strides, keys, kv_head, present, VALUE_DIM, VALUE_PADDED)
            peak, mass, out = _add_keys((peak, mass, out), s, v, PRECISION)

    if BLOCK > 0:
        blocks = tl.where(keep < past, past // BLOCK, 0)
        first_mean = (tl.load(Slots + first + index).to(tl.int64) * KV_HEADS + kv_head) * most_blocks
        for first_block in range(0, blocks, STEP):
            block = first_block + tl.arange(0, STEP)
            exists = block < blocks
            mean = (first_mean + block)[:, None]
            k = tl.load(KeyMeans + mean * PADDED + tl.arange(0, PADDED), mask=exists[:, None], other=0.0)
            s, _ = scores(tl.dot(q, tl.trans(k), input_precision=PRECISION), scale, softcap, CAPPED)
            s += LOG2_E * tl.load(MeanWeights + row * most_blocks + block, mask=exists, other=float("-inf"))[None, :]
            v = tl.load(ValueMeans + mean * VALUE_PADDED + tl.arange(0, VALUE_PADDED), mask=exists[:, None], other=0.0)
            peak, mass, out = _add_keys((peak, mass, out), s, v, PRECISION)

    column = tl.arange(0, VALUE_PADDED)
    result = (out / mass[:, None]).to(Out.dtype.element_ty)
    tl.store(pointers(Out, out_strides, rows, head, column), result, mask=real[:, None] & (column < VALUE_DIM)[None, :])
