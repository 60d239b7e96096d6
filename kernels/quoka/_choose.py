"""Top-k: the keys that a chunk keeps."""

import triton
import triton.language as tl

from centrifuge.kernels.quoka._dropped import draws
from centrifuge.kernels.quoka._tokens import LOWEST, float_of, load_chunk, rank_of

_STEP = tl.constexpr(1024)  # so that each thread has its own keys, and none reads what another has just changed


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


@triton.jit
def _add_draws(Ranks: tl.tensor, n: tl.tensor, sinks: int, past: tl.tensor, MOST_WEIGHT: tl.constexpr) -> None:
    """Turns the ranks of n scores into those of priorities."""
    for start in range(0, n, _STEP):
        j = start + tl.arange(0, _STEP)
        score = float_of(tl.load(Ranks + j, mask=j < n, other=0))
        tl.store(Ranks + j, rank_of(score + draws(sinks + j, past, MOST_WEIGHT)), mask=j < n)
    tl.debug_barrier()


@triton.jit
def _weigh_kept(
    Ranks: tl.tensor,
    Chosen: tl.tensor,
    Weights: tl.tensor,
    n: tl.tensor,
    bar: tl.tensor,
    sinks: int,
    past: tl.tensor,
    MOST_WEIGHT: tl.constexpr,
) -> None:
    """Weights = how far each of n chosen keys scores below the bar, which is a rank."""
    tl.debug_barrier()
    for start in range(0, n, _STEP):
        i = start + tl.arange(0, _STEP)
        key = tl.load(Chosen + i, mask=i < n, other=sinks)
        below = float_of(bar) - float_of(tl.load(Ranks + key - sinks)) + draws(key, past, MOST_WEIGHT)
        tl.store(Weights + i, tl.where(below > 0, below, 0.0), mask=i < n)


@triton.jit(do_not_specialize=["first", "sinks", "window"])
def choose_keys(
    Chunks: tl.tensor,
    Ranks: tl.tensor,
    Spare: tl.tensor,
    Chosen: tl.tensor,
    KeptWeights: tl.tensor,
    width: int,
    most_kept: int,
    first: int,
    sinks: int,
    window: int,
    KV_HEADS: tl.constexpr,
    SETS: tl.constexpr,
    MOST_WEIGHT: tl.constexpr,
    ADDS_DRAWS: tl.constexpr,
) -> None:
    """Chosen[chunk, head] = the sinks, the best keys and the window, in order. The earlier key wins a tie.

    A program takes one chunk and head, and finds the lowest rank that is kept. To spare
    32 passes over all keys, it first takes the maxima of SETS disjoint sets of them: the k-th largest
    of those is a floor that few other keys reach. The keys that reach it go to Spare [.., 2, SETS]. If they
    do not fit, as with a large budget or many ties, the search runs over all keys.

    With a MOST_WEIGHT above 1, the keys are sampled, and KeptWeights[chunk, head] = the log of how many keys each
    chosen one stands for. Each score needs its draw for that, which ADDS_DRAWS adds if the scoring has not.
    """
    _, past, _, keep, _ = load_chunk(Chunks, first + tl.program_id(0) // KV_HEADS)
    if keep == past:
        return
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, SETS)
    ranks, spare, chosen = Ranks + row * width, Spare + row * (2 * SETS), Chosen + row * most_kept
    n, wanted = past - sinks - window, keep - sinks - window
    for start in range(0, sinks + window, SETS):
        j = start + lane
        place = tl.where(j < sinks, j, j + wanted)
        tl.store(chosen + place, tl.where(j < sinks, j, j + n), mask=j < sinks + window)
        if MOST_WEIGHT > 1:
            tl.store(KeptWeights + row * most_kept + place, 0.0, mask=j < sinks + window)
    if wanted == 0:
        return
    if ADDS_DRAWS:
        _add_draws(ranks, n, sinks, past, MOST_WEIGHT)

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
    if MOST_WEIGHT > 1:
        weights = KeptWeights + row * most_kept
        _weigh_kept(Ranks + row * width, chosen + sinks, weights + sinks, wanted, least, sinks, past, MOST_WEIGHT)
