"""The dropped keys' share of the softmax. `sample` and `select` in centrifuge/_quoka/reference.py define it."""

import triton
import triton.language as tl

from centrifuge.kernels.quoka._tokens import key_rows, load_chunk, load_rows

_DRAWS, _DRAW_STEP = tl.constexpr(4096), tl.constexpr(2531)


@triton.jit
def draws(position: tl.tensor, past: tl.tensor, MOST_WEIGHT: tl.constexpr) -> tl.tensor:
    step = (((position - past) & (_DRAWS - 1)) * _DRAW_STEP) & (_DRAWS - 1)
    return -tl.log(tl.maximum((step.to(tl.float32) + 0.5) * (1 / _DRAWS), 1 / MOST_WEIGHT))


@triton.jit
def _average(
    X: tl.tensor,
    strides: tl.tuple,
    layout: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    Mean: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 16
    key = tl.arange(0, STEP)
    sums = tl.zeros([STEP, PADDED], tl.float32)
    for start in range(0, BLOCK, STEP):
        rows = key_rows(layout, sequence, block * BLOCK + start + key, key >= 0, PAGE)
        sums += load_rows(X, strides, rows, head, key >= 0, DIM, PADDED).to(tl.float32)
    tl.store(Mean + tl.arange(0, PADDED), (tl.sum(sums, 0) * (1 / BLOCK)).to(Mean.dtype.element_ty))


@triton.jit(do_not_specialize=["first"])
def average_blocks(
    K: tl.tensor,
    k_strides: tl.tuple,
    V: tl.tensor,
    v_strides: tl.tuple,
    Chunks: tl.tensor,
    layout: tl.tuple,
    Slots: tl.tensor,
    KeyMeans: tl.tensor,
    ValueMeans: tl.tensor,
    most_blocks: int,
    first: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """KeyMeans[slot, head, block] = the mean of the block's keys, and ValueMeans likewise.

    Slots [chunks] says where each chunk's sequence has its means. Each block is averaged once, for the first chunk
    that sees it. After a cached prefix that chunk has many, so SHARES programs take turns at them.
    """
    index = first + tl.program_id(0) // (SHARES * KV_HEADS)
    head = tl.program_id(0) // SHARES % KV_HEADS
    sequence, past, _, keep, _ = load_chunk(Chunks, index)
    if keep == past:
        return
    last_sequence, last_past, _, last_keep, _ = load_chunk(Chunks, tl.maximum(index - 1, 0))
    follows = (index > 0) & (last_sequence == sequence) & (last_keep < last_past)
    block = tl.where(follows, last_past // BLOCK, 0) + tl.program_id(0) % SHARES
    first_row = (tl.load(Slots + index).to(tl.int64) * KV_HEADS + head) * most_blocks
    while block < past // BLOCK:
        key_mean = KeyMeans + (first_row + block) * PADDED
        value_mean = ValueMeans + (first_row + block) * VALUE_PADDED
        _average(K, k_strides, layout, sequence, head, block, key_mean, DIM, PADDED, PAGE, BLOCK)
        _average(V, v_strides, layout, sequence, head, block, value_mean, VALUE_DIM, VALUE_PADDED, PAGE, BLOCK)
        block += SHARES


@triton.jit(do_not_specialize=["first"])
def weigh_means(
    Chunks: tl.tensor,
    Chosen: tl.tensor,
    KeptWeights: tl.tensor,
    MeanWeights: tl.tensor,
    most_kept: int,
    most_blocks: int,
    first: int,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """MeanWeights[chunk, head, block] = log(the block's keys - those that its kept keys stand for).

    The keys after the last whole block count towards it. A program takes one chunk and head. It compares each kept
    key with each block, as atomic sums would differ from run to run.
    """
    BLOCKS: tl.constexpr = 32
    KEYS: tl.constexpr = 128
    _, past, _, keep, _ = load_chunk(Chunks, first + tl.program_id(0) // KV_HEADS)
    if keep == past:
        return
    row = tl.program_id(0).to(tl.int64)
    blocks = past // BLOCK
    for first_block in range(0, blocks, BLOCKS):
        block = first_block + tl.arange(0, BLOCKS)
        covered = tl.zeros([BLOCKS, KEYS], tl.float32)
        for start in range(0, keep, KEYS):
            i = start + tl.arange(0, KEYS)
            home = tl.minimum(tl.load(Chosen + row * most_kept + i, mask=i < keep, other=0) // BLOCK, blocks - 1)
            weight = tl.exp(tl.load(KeptWeights + row * most_kept + i, mask=i < keep, other=float("-inf")))
            covered += tl.where(block[:, None] == home[None, :], weight[None, :], 0.0)
        size = tl.where(block == blocks - 1, past - block * BLOCK, BLOCK)
        left = tl.maximum(size - tl.sum(covered, 1), 1e-12)
        tl.store(MeanWeights + row * most_blocks + block, tl.log(left), mask=block < blocks)
