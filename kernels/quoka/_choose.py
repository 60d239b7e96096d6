"""Top-k: the keys that a chunk keeps."""

import triton
import triton.language as tl

from centrifuge.kernels.quoka._tokens import LOWEST, load_chunk


@triton.jit
def _count_from(Ranks: tl.tensor, n: tl.tensor, least: tl.tensor, SETS: tl.constexpr) -> tl.tensor:
    counts = tl.zeros([SETS], tl.int32)
    for start in range(0, n, SETS):
        j = start + tl.arange(0, SETS)
        counts += (tl.load(Ranks + j, mask=j < n, other=LOWEST) >= least).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _kth_of_tile(ranks: tl.tensor, k: tl.tensor) -> tl.tensor:
    least = tl.where(tl.sum((ranks >= 0).to(tl.int32), 0) >= k, 0, LOWEST)
    for bit in range(31):
        trial = least | (1 << (30 - bit))
        least = tl.where(tl.sum((ranks >= trial).to(tl.int32), 0) >= k, trial, least)
    return least


@triton.jit
def _kth(Ranks: tl.tensor, n: tl.tensor, k: tl.tensor, SETS: tl.constexpr) -> tl.tensor:
    """The k-th largest of n ranks, found bit by bit."""
    if n <= SETS:
        least = _kth_of_tile(tl.load(Ranks + tl.arange(0, SETS), mask=tl.arange(0, SETS) < n, other=LOWEST), k)
    else:
        least = tl.where(_count_from(Ranks, n, 0, SETS) >= k, 0, LOWEST)
        for bit in range(31):
            trial = least | (1 << (30 - bit))
            least = tl.where(_count_from(Ranks, n, trial, SETS) >= k, trial, least)
    return least


@triton.jit(do_not_specialize=["first", "sinks", "window"])
def choose_keys(
    Chunks: tl.tensor,
    Ranks: tl.tensor,
    Spare: tl.tensor,
    Chosen: tl.tensor,
    width: int,
    most_kept: int,
    first: int,
    sinks: int,
    window: int,
    KV_HEADS: tl.constexpr,
    SETS: tl.constexpr,
) -> None:
    """Chosen[chunk, head] = the sinks, the best keys and the window, in order. The earlier key wins a tie.

    A program takes one chunk and head, and finds the lowest rank that is kept. To spare
    32 passes over all keys, it first takes the maxima of SETS disjoint sets of them: the k-th largest
    of those is a floor that few other keys reach. The keys that reach it go to Spare [.., 2, SETS]. If they
    do not fit, as with a large budget or many ties, the search runs over all keys.
    """
    _, past, _, keep, _ = load_chunk(Chunks, first + tl.program_id(0) // KV_HEADS)
    if keep == past:
        return
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, SETS)
    ranks, spare, chosen = Ranks + row * width, Spare + row * (2 * SETS), Chosen + row * most_kept
    n, wanted = past - sinks - window, keep - sinks - window
    for start in range(0, sinks + window, SETS):
        j = start + lane
        tl.store(chosen + tl.where(j < sinks, j, j + wanted), tl.where(j < sinks, j, j + n), mask=j < sinks + window)
    if wanted == 0:
        return

    found = n
    if (n > SETS) & (wanted <= SETS // 2):
        tops = tl.full([SETS], LOWEST, tl.int32)
        for start in tl.range(0, n, SETS, num_stages=3):
            tops = tl.maximum(tops, tl.load(ranks + start + lane, mask=start + lane < n, other=LOWEST))
        floor = _kth_of_tile(tops, wanted)
        found = 0
        for start in tl.range(0, n, SETS, num_stages=3):
            rank = tl.load(ranks + start + lane, mask=start + lane < n, other=LOWEST)
            hit = (rank >= floor).to(tl.int32)
            slot = found + tl.cumsum(hit, 0) - 1
            tl.store(spare + slot, rank, mask=(hit > 0) & (slot < SETS))
            tl.store(spare + SETS + slot, start + lane, mask=(hit > 0) & (slot < SETS))
            found += tl.sum(hit, 0)
        tl.debug_barrier()
    narrowed = (found < n) & (found <= SETS)
    if narrowed:
        ranks, n = spare, found

    least = _kth(ranks, n, wanted, SETS)
    ties = wanted - tl.where(least == 2**31 - 1, 0, _count_from(ranks, n, tl.minimum(least, 2**31 - 2) + 1, SETS))
    taken = sinks
    for start in range(0, n, SETS):
        j = start + lane
        rank = tl.load(ranks + j, mask=j < n, other=LOWEST)
        tied = (rank == least).to(tl.int32)
        take = ((rank > least) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        key = tl.where(narrowed, tl.load(spare + SETS + lane, mask=narrowed & (j < n), other=0), j)
        tl.store(chosen + taken + tl.cumsum(take, 0) - 1, sinks + key, mask=take > 0)
        ties -= tl.sum(tied, 0)
        taken += tl.sum(take, 0)
