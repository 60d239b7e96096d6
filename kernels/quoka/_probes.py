"""The probes that stand for a chunk's queries. Formulas are in centrifuge/_quoka/reference.py.

Each kernel writes Probes [chunks, KV_HEADS, probes, PADDED] and Offsets [chunks, KV_HEADS, probes], which is
subtracted from a probe's scores. A spare probe has an infinite offset. Chunks that keep all keys are skipped.
"""

import triton
import triton.language as tl

from centrifuge.kernels.quoka._tokens import key_rows, load_chunk, load_rows, pointers, query_rows, rank_of

_TINY = tl.constexpr(1e-12)
_SAMPLED_KEYS = tl.constexpr(128)
_TAKEN = tl.constexpr(2**63 - 1)


@triton.jit
def _store(Probes: tl.tensor, Offsets: tl.tensor, probes: tl.tensor, offsets: tl.tensor, real: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64) * probes.shape[0] + tl.arange(0, probes.shape[0])
    target = Probes + row[:, None] * probes.shape[1] + tl.arange(0, probes.shape[1])[None, :]
    tl.store(target, tl.where(real[:, None], probes, 0.0).to(Probes.dtype.element_ty))
    tl.store(Offsets + row, tl.where(real, offsets, float("inf")))


@triton.jit
def _log_mass(
    probes: tl.tensor,
    K: tl.tensor,
    k_strides: tl.tuple,
    layout: tl.tuple,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    past: tl.tensor,
    scale: float,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Each probe's log-sum-exp over an even sample of the `past` keys."""
    peak, mass = tl.full([probes.shape[0]], -1e30, tl.float32), tl.zeros([probes.shape[0]], tl.float32)
    for start in range(0, _SAMPLED_KEYS, STEP):
        position = (start + tl.arange(0, STEP)).to(tl.int64) * past // _SAMPLED_KEYS
        every = tl.full([STEP], True, tl.int1)
        k = load_rows(K, k_strides, key_rows(layout, sequence, position, every, PAGE), kv_head, every, DIM, PADDED)
        s = scale * tl.dot(probes, tl.trans(k), input_precision=PRECISION)
        top = tl.maximum(peak, tl.max(s, 1))
        peak, mass = top, mass * tl.exp(peak - top) + tl.sum(tl.exp(s - top[:, None]), 1)
    return peak + tl.log(mass)


@triton.jit(do_not_specialize=["first"])
def all_probes(
    Q: tl.tensor,
    q_strides: tl.tuple,
    K: tl.tensor,
    k_strides: tl.tuple,
    Chunks: tl.tensor,
    layout: tl.tuple,
    Probes: tl.tensor,
    Offsets: tl.tensor,
    first: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Every query is a probe. A program takes SLOTS (query, head of the group) pairs, of a chunk's TILES such tiles.

    The pairs lie without gaps, so that a group of three costs no more to score than three heads.
    """
    sequence, past, count, keep, shift = load_chunk(Chunks, first + tl.program_id(0) // (TILES * KV_HEADS))
    if keep == past:
        return
    kv_head, pair = tl.program_id(0) // TILES % KV_HEADS, tl.program_id(0) % TILES * SLOTS + tl.arange(0, SLOTS)
    real = pair < count * GROUP
    rows = query_rows(layout, sequence, past + pair // GROUP, shift, real, PAGE)
    probes = load_rows(Q, q_strides, rows, kv_head * GROUP + pair % GROUP, real, DIM, PADDED)
    lse = _log_mass(probes, K, k_strides, layout, sequence, kv_head, past, scale, DIM, PADDED, PAGE, PRECISION, STEP)
    _store(Probes, Offsets, probes, lse, real)


@triton.jit(do_not_specialize=["first"])
def paper_probes(
    Q: tl.tensor,
    q_strides: tl.tuple,
    Chunks: tl.tensor,
    layout: tl.tuple,
    Probes: tl.tensor,
    Offsets: tl.tensor,
    first: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
    CHUNK: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """A program takes one chunk and KV head. It reads the chunk SLICE columns at a time, as a cosine needs no more."""
    sequence, past, count, keep, shift = load_chunk(Chunks, first + tl.program_id(0) // KV_HEADS)
    if keep == past:
        return
    query, slot = tl.arange(0, CHUNK), tl.arange(0, SLOTS)
    real, filled = query < count, slot < tl.minimum(count, QUERIES)
    rows = query_rows(layout, sequence, past + query, shift, real, PAGE)
    probes = tl.zeros([SLOTS, PADDED], tl.float32)
    for g in range(GROUP):
        head = tl.program_id(0) % KV_HEADS * GROUP + g
        order = slot
        if count > QUERIES:
            along, squares = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
            for start in range(0, DIM, SLICE):
                column = start + tl.arange(0, SLICE)
                inside = real[:, None] & (column < DIM)[None, :]
                x = tl.load(pointers(Q, q_strides, rows, head, column), mask=inside, other=0.0).to(tl.float32)
                along += tl.sum(x * tl.sum(x, 0)[None, :], 1)
                squares += tl.sum(x * x, 1)
            likeness = rank_of(along / tl.maximum(tl.sqrt(squares), _TINY))
            left = tl.where(real, likeness.to(tl.int64) << 32 | query, _TAKEN)  # the index breaks ties
            for i in range(QUERIES):
                least = tl.min(left, 0)
                order = tl.where(slot == i, (least & 0xFFFF).to(tl.int32), order)
                left = tl.where(left == least, _TAKEN, left)
        picked = query_rows(layout, sequence, past + order, shift, filled, PAGE)
        q = load_rows(Q, q_strides, picked, head, filled, DIM, PADDED).to(tl.float32)
        probes += q / tl.maximum(tl.sqrt(tl.sum(q * q, 1)), _TINY)[:, None]
    _store(Probes, Offsets, probes / GROUP, tl.zeros([SLOTS], tl.float32), filled)


@triton.jit(do_not_specialize=["first"])
def pooled_probes(
    Q: tl.tensor,
    q_strides: tl.tuple,
    K: tl.tensor,
    k_strides: tl.tuple,
    Chunks: tl.tensor,
    layout: tl.tuple,
    Probes: tl.tensor,
    Offsets: tl.tensor,
    first: int,
    scale: float,
    Runs: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes one chunk and query head, of HEADS for each KV head. Step t reads query t of every run.

    Where heads differ in their probes, it takes SLOTS of one head's instead, and Runs [KV_HEADS, HEADS, 3] says
    which: the head in its group, its number of probes, and the first of these.
    """
    g, kv_head = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS % KV_HEADS
    slot, queries = tl.arange(0, SLOTS), QUERIES
    if Runs is not None:
        entry = Runs + tl.program_id(0) % (KV_HEADS * HEADS) * 3
        g, queries, slot = tl.load(entry), tl.load(entry + 1), slot + tl.load(entry + 2)
    sequence, past, count, keep, shift = load_chunk(Chunks, first + tl.program_id(0) // (HEADS * KV_HEADS))
    if keep == past:
        return
    runs, head = tl.minimum(count, queries), kv_head * GROUP + g
    filled = (slot < runs) & (g < GROUP)
    begin, end = tl.cdiv(slot * count, runs), tl.cdiv((slot + 1) * count, runs)
    total = tl.zeros([SLOTS, PADDED], tl.float32)
    for t in range(0, count, SLOTS):
        real = (t + tl.arange(0, SLOTS) < count) & (g < GROUP)
        rows = query_rows(layout, sequence, past + t + tl.arange(0, SLOTS), shift, real, PAGE)
        total += load_rows(Q, q_strides, rows, head, real, DIM, PADDED).to(tl.float32)
    mean = tl.sum(total, 0)[None, :] / count

    total, squares = tl.zeros([SLOTS, PADDED], tl.float32), tl.zeros([SLOTS], tl.float32)
    for t in range(tl.cdiv(count, runs)):
        real = filled & (begin + t < end)
        rows = query_rows(layout, sequence, past + begin + t, shift, real, PAGE)
        offset = load_rows(Q, q_strides, rows, head, real, DIM, PADDED).to(tl.float32) - mean
        weight = tl.where(real, tl.sum(offset * offset, 1), 0.0)
        total += weight[:, None] * offset
        squares += weight * weight
    probes = (mean + total / tl.maximum(tl.sqrt(squares), _TINY)[:, None]).to(Probes.dtype.element_ty)
    lse = _log_mass(probes, K, k_strides, layout, sequence, kv_head, past, scale, DIM, PADDED, PAGE, PRECISION, STEP)
    _store(Probes, Offsets, probes, lse, filled)
