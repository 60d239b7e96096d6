"""The attention backward: one kernel for dq, one for dk and dv, and no atomics.

With P = exp(S - lse) from the forward's lse, and delta = dO . O:
    dS = P (dO V^T - delta),  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO
Q, Out, dOut and dQ are [queries, HEADS, DIM], and K and V [keys, KV_HEADS, DIM]. Lse is [queries, HEADS]. Statistics
is [HEADS, 2, queries rounded up to 16]: lse in base 2, and delta. A tile that no row sees is never loaded.
A filtered backward gives both kernels the kept queries, the first all keys, and the second the kept keys.
"""

import triton
import triton.language as tl

from centrifuge.kernels._scores import LOG2_E, scores
from centrifuge.kernels.training._tiles import hide, load_bounds, load_rows, stage_of, store_rows


@triton.jit(do_not_specialize=["queries", "keys"])
def attention_dq(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    dOut: tl.tensor,
    Lse: tl.tensor,
    Statistics: tl.tensor,
    dQ: tl.tensor,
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
    """dQ. Also writes Statistics.

    A program takes ROWS queries of one head, in the forward's order and for its reasons.
    """
    head = tl.program_id(0) % HEADS
    start = (tl.cdiv(queries, ROWS) - 1 - tl.program_id(0) // HEADS) * ROWS
    kv_offset = head // (HEADS // KV_HEADS) * DIM
    row = start + tl.arange(0, ROWS)
    padded = tl.cdiv(queries, 16).to(tl.int64) * 16
    statistics = Statistics + head * 2 * padded + row
    q = load_rows(Q + head * DIM, start, queries, HEADS * DIM, ROWS, DIM, PADDED, True)
    dout = load_rows(dOut + head * DIM, start, queries, HEADS * DIM, ROWS, DIM, PADDED, True)
    out = load_rows(Out + head * DIM, start, queries, HEADS * DIM, ROWS, DIM, PADDED, True)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    lse = tl.load(Lse + row.to(tl.int64) * HEADS + head, mask=row < queries, other=0.0) * LOG2_E
    tl.store(statistics, lse, mask=row < queries)
    tl.store(statistics + padded, delta, mask=row < queries)
    dq = tl.zeros([ROWS, PADDED], tl.float32)
    lists = Lists + (start // ROWS).to(tl.int64) * (2 + tl.cdiv(keys, STEP))
    lo, hi = load_bounds(Bounds, row, queries)

    for masked in tl.static_range(2):
        begin, end = stage_of(lists, masked)
        for entry in range(begin, end):
            key = tl.load(lists + entry) * STEP
            k = load_rows(K + kv_offset, key, keys, KV_HEADS * DIM, STEP, DIM, PADDED, masked)
            v = load_rows(V + kv_offset, key, keys, KV_HEADS * DIM, STEP, DIM, PADDED, masked)
            s, slope = scores(tl.dot(q, tl.trans(k), input_precision=PRECISION), scale, softcap, CAPPED)
            s -= lse[:, None]
            if masked:
                column = key + tl.arange(0, STEP)
                ends = tl.load(Ends + column, mask=column < keys, other=0)
                s = hide(s, row[:, None], lo[:, None], hi[:, None], column[None, :], ends[None, :])
            ds = tl.exp2(s) * slope * (tl.dot(dout, tl.trans(v), input_precision=PRECISION) - delta[:, None])
            dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=PRECISION)

    store_rows(dQ + head * DIM, dq * scale, start, queries, HEADS * DIM, DIM)


@triton.jit(do_not_specialize=["queries", "parts", "keys"])
def attention_dkdv(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    dOut: tl.tensor,
    Statistics: tl.tensor,
    dKdV: tl.tensor,
    Bounds: tl.tensor,
    Ends: tl.tensor,
    Lists: tl.tensor,
    queries: int,
    keys: int,
    scale: float,
    softcap: float,
    parts: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    CAPPED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """dK and dV. Lists has a row for each tile of keys.

    A program takes ROWS keys and HEADS // parts query heads of one GQA group, and writes its sums to
    dKdV [2, keys, parts, DIM]. More parts than KV heads fill a GPU when there are few tiles.
    Scores are computed transposed, so both outputs accumulate with no transpose in registers.
    """
    part = tl.program_id(0) % parts
    start = tl.program_id(0) // parts * ROWS
    kv_offset = part // (parts // KV_HEADS) * DIM
    k = load_rows(K + kv_offset, start, keys, KV_HEADS * DIM, ROWS, DIM, PADDED, True)
    v = load_rows(V + kv_offset, start, keys, KV_HEADS * DIM, ROWS, DIM, PADDED, True)
    key, lists = start + tl.arange(0, ROWS), Lists + (start // ROWS).to(tl.int64) * (2 + tl.cdiv(queries, STEP))
    ends = tl.load(Ends + key, mask=key < keys, other=0)
    dk = tl.zeros([ROWS, PADDED], tl.float32)
    dv = tl.zeros([ROWS, PADDED], tl.float32)
    padded = tl.cdiv(queries, 16).to(tl.int64) * 16

    # Hoisting each stage's addresses out of this loop would take more registers than there are.
    for head in tl.range(part * (HEADS // parts), (part + 1) * (HEADS // parts), disable_licm=True):
        statistics = Statistics + padded * 2 * head
        for masked in tl.static_range(2):
            begin, end = stage_of(lists, masked)
            for entry in range(begin, end):
                query = tl.load(lists + entry) * STEP
                q = load_rows(Q + head * DIM, query, queries, HEADS * DIM, STEP, DIM, PADDED, masked)
                dout = load_rows(dOut + head * DIM, query, queries, HEADS * DIM, STEP, DIM, PADDED, masked)
                column = query + tl.arange(0, STEP)
                lse = tl.load(statistics + column, mask=column < queries, other=0.0)
                delta = tl.load(statistics + padded + column, mask=column < queries, other=0.0)
                s, slope = scores(tl.dot(k, tl.trans(q), input_precision=PRECISION), scale, softcap, CAPPED)
                s -= lse[None, :]
                if masked:
                    lo, hi = load_bounds(Bounds, column, queries)
                    s = hide(s, column[None, :], lo[None, :], hi[None, :], key[:, None], ends[:, None])
                p = tl.exp2(s)
                dv = tl.dot(p.to(q.dtype), dout, dv, input_precision=PRECISION)
                ds = p * slope * (tl.dot(v, tl.trans(dout), input_precision=PRECISION) - delta[None, :])
                dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=PRECISION)

    store_rows(dKdV + part * DIM, dk * scale, start, keys, parts * DIM, DIM)
    store_rows(dKdV + (tl.cast(keys, tl.int64) * parts + part) * DIM, dv, start, keys, parts * DIM, DIM)
