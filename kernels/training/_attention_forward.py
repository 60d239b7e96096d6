"""The attention forward, for trees, masks and soft-capping that PyTorch's kernels lack."""

import triton
import triton.language as tl

from centrifuge.kernels._scores import LOG2_E, scores
from centrifuge.kernels.training._tiles import hide, load_bounds, load_rows, stage_of, store_rows


@triton.jit(do_not_specialize=["queries", "keys"])
def attention_forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    Bounds: tl.tensor,
    Ends: tl.tensor,
    Lists: tl.tensor,
    queries: int,
    keys: int,
    scale: float,
    softcap: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    CAPPED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Out = softmax(scale Q K^T) V over the keys that each query sees, by online softmax.

    Q and Out are [queries, HEADS, DIM], K and V [keys, KV_HEADS, DIM] and Lse [queries, HEADS].
    A program takes ROWS queries of one head. Heads vary fastest, so a GQA group
    finds its keys in L2, and later queries, which see more, start first.
    """
    head = tl.program_id(0) % HEADS
    start = (tl.cdiv(queries, ROWS) - 1 - tl.program_id(0) // HEADS) * ROWS
    kv_offset = head // (HEADS // KV_HEADS) * DIM
    q = load_rows(Q + head * DIM, start, queries, HEADS * DIM, ROWS, DIM, PADDED, True)
    row, lists = start + tl.arange(0, ROWS), Lists + (start // ROWS).to(tl.int64) * (2 + tl.cdiv(keys, STEP))
    lo, hi = load_bounds(Bounds, row, queries)
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row with no key yet makes no NaN
    mass = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, PADDED], tl.float32)

    for masked in tl.static_range(2):
        begin, end = stage_of(lists, masked)
        for entry in range(begin, end):
            key = tl.load(lists + entry) * STEP
            k = load_rows(K + kv_offset, key, keys, KV_HEADS * DIM, STEP, DIM, PADDED, masked)
            s, _ = scores(tl.dot(q, tl.trans(k), input_precision=PRECISION), scale, softcap, CAPPED)
            if masked:
                column = key + tl.arange(0, STEP)
                ends = tl.load(Ends + column, mask=column < keys, other=0)
                s = hide(s, row[:, None], lo[:, None], hi[:, None], column[None, :], ends[None, :])
            top = tl.maximum(peak, tl.max(s, 1))
            p, decay = tl.exp2(s - top[:, None]), tl.exp2(peak - top)
            peak, mass = top, mass * decay + tl.sum(p, 1)
            v = load_rows(V + kv_offset, key, keys, KV_HEADS * DIM, STEP, DIM, PADDED, masked)
            out = tl.dot(p.to(v.dtype), v, out * decay[:, None], input_precision=PRECISION)

    divisor = tl.where(mass == 0, 1.0, mass)
    store_rows(Out + head * DIM, out / divisor[:, None], start, queries, HEADS * DIM, DIM)
    lse = tl.where(mass == 0, float("-inf"), (peak + tl.log2(divisor)) / LOG2_E)
    tl.store(Lse + row.to(tl.int64) * HEADS + head, lse, mask=row < queries)
