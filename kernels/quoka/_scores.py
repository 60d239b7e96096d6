"""A score for each key that a chunk may choose."""

import triton
import triton.language as tl

from centrifuge.kernels.quoka._tokens import key_rows, load_rows, rank_of


@triton.jit(do_not_specialize=["first", "chunks", "sinks", "window"])
def score_keys(
    K: tl.tensor,
    k_strides: tl.tuple,
    Chunks: tl.tensor,
    layout: tl.tuple,
    Probes: tl.tensor,
    Offsets: tl.tensor,
    Ranks: tl.tensor,
    width: int,
    first: int,
    chunks: int,
    sinks: int,
    window: int,
    scale: float,
    Used: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    PAPER: tl.constexpr,
    PROBES: tl.constexpr,
    TOGETHER: tl.constexpr,
    PART: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Ranks[chunk, head, j] = the rank of max over probes of (scale * probe . k - offset), for key sinks + j.

    The paper's rule divides by the key's length instead. A program takes SPAN keys of one head and
    TOGETHER chunks, so that each key that it loads meets a full tile of probes, PART from each chunk.
    Keys run down the tile, so that the maximum stays within a few threads. Chunks vary fastest, so
    that neighbouring programs find the keys in L2. Used [KV_HEADS] counts the probes of each, if they differ.
    """
    tiles = tl.cdiv(chunks, TOGETHER)
    start, head = tl.program_id(0) % tiles * TOGETHER, tl.program_id(0) // tiles % KV_HEADS
    begin = tl.program_id(0) // (tiles * KV_HEADS) * SPAN
    chunk, column = start + tl.arange(0, TOGETHER), tl.arange(0, TOGETHER * PART)
    entry = Chunks + (first + chunk).to(tl.int64) * 5
    sequences = tl.load(entry, mask=chunk < chunks, other=0)
    past = tl.load(entry + 1, mask=chunk < chunks, other=0)
    selects = tl.load(entry + 3, mask=chunk < chunks, other=0) < past
    left = tl.where(selects & (past - window - sinks > begin), past - window - sinks, 0)
    ranks = Ranks + (chunk.to(tl.int64) * KV_HEADS + head) * width
    owner = tl.minimum(start + column // PART, chunks - 1).to(tl.int64)

    while tl.max(left, 0) > 0:  # once for each sequence among the chunks
        sequence = tl.max(tl.where(left > 0, sequences, 0), 0)
        ends = tl.where(sequences == sequence, left, 0)
        left -= ends
        end = tl.minimum(tl.max(ends, 0), begin + SPAN)
        written = tl.reshape(tl.broadcast_to((ends > 0)[:, None], [TOGETHER, PART]), [TOGETHER * PART])
        for part in range(0, PROBES if Used is None else tl.load(Used + head), PART):
            row = (owner * KV_HEADS + head) * PROBES + part + column % PART
            probes = tl.load(Probes + row[:, None] * PADDED + tl.arange(0, PADDED), mask=written[:, None], other=0.0)
            offsets = tl.load(Offsets + row, mask=written, other=0.0)
            for key in range(begin, end, STEP):
                j = key + tl.arange(0, STEP)
                rows = key_rows(layout, sequence.to(tl.int64), sinks + j, j < end, PAGE)
                k = load_rows(K, k_strides, rows, head, j < end, DIM, PADDED)
                s = tl.dot(k, tl.trans(probes), input_precision=PRECISION) * scale - offsets[None, :]
                best = tl.max(tl.reshape(s, [STEP, TOGETHER, PART]), 2)
                if PAPER:
                    best /= tl.maximum(tl.sqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1)), 1e-12)[:, None]
                target, wanted = ranks[None, :] + j[:, None], j[:, None] < ends[None, :]
                rank = rank_of(best)
                if PROBES > PART:
                    rank = tl.maximum(rank, tl.load(target, mask=wanted & (part > 0), other=-(2**31 - 1)))
                tl.store(target, rank, mask=wanted)
            if PROBES > PART:
                tl.debug_barrier()
