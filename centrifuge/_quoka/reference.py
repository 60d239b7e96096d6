"""QuoKA attention in plain PyTorch, one sequence and one chunk at a time. The kernels must agree with it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._quoka.options import BLOCK, DRAW_STEP, DRAWS, INDEXED, MOST_DECODED_WEIGHT, MOST_WEIGHT, Rule

SAMPLED_KEYS = 128  # of which a pooled probe's softmax denominator is taken
TINY = 1e-12  # the least length that a vector is divided by, and the least weight of a mean


@dataclass(frozen=True)
class Softmax:
    """How products of queries and keys become weights."""

    scale: float
    softcap: float | None = None
    sink_logits: Tensor | None = None  # [heads]: a score that takes weight and has no value


class Seen(NamedTuple):
    """The keys that a chunk attends to. The last are its own."""

    k: Tensor  # [kv_heads, keys, dim]
    v: Tensor
    log_weights: Tensor | None = None  # [kv_heads, n]: the log of how many keys each of the first n stands for


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1, eps=TINY)


def paper_probes(q: Tensor, count: int) -> Tensor:
    """[kv_heads, group, n, dim] to [kv_heads, count, dim]: the queries least like their mean, averaged by rank."""
    unit = _unit(_wide(q))
    if q.shape[2] > count:
        likeness = (unit * _wide(q).mean(2, keepdim=True)).sum(-1)
        unit = unit.take_along_dim(likeness.argsort(stable=True)[..., :count, None], 2)
    return unit.mean(1).to(q.dtype)


def pooled_probes(q: Tensor, count: int) -> Tensor:
    """[kv_heads, group, n, dim] to [kv_heads, group * count, dim]: a probe for each run of queries.

    A probe is the chunk's mean plus its run's offsets from that mean. The weights favour far queries
    and have unit length, so that a probe lies as far from the mean as a query does.
    """
    n, count = q.shape[2], min(count, q.shape[2])
    mean = _wide(q).mean(2, keepdim=True)
    offsets = q - mean
    in_run = torch.arange(n, device=q.device) * count // n == torch.arange(count, device=q.device)[:, None]
    weights = _unit(in_run * offsets.square().sum(-1)[:, :, None])
    return (mean + weights @ offsets).flatten(1, 2).to(q.dtype)


def _pooled_scores(q: Tensor, k: Tensor, count: int, scale: float) -> Tensor:
    probes = q.flatten(1, 2) if count >= q.shape[2] else pooled_probes(q, count)  # a run of one is its query
    logits = scale * (_wide(probes) @ _wide(k).mT)
    spaced = torch.arange(SAMPLED_KEYS, device=q.device) * k.shape[1] // SAMPLED_KEYS
    return (logits - logits[..., spaced].logsumexp(-1, keepdim=True)).amax(1)


def key_scores(q: Tensor, k: Tensor, rule: Rule, scale: float) -> Tensor:
    """[kv_heads, past], for a chunk's q [kv_heads, group, n, dim] and the keys before it, [kv_heads, past, dim]."""
    if rule.paper:
        return (_wide(paper_probes(q, rule.queries)) @ _unit(_wide(k)).mT).amax(1)
    if rule.head_queries:
        counts = iter(rule.head_queries)
        by_head = [
            [_pooled_scores(x[None, None], own[None], next(counts), scale) for x in heads]
            for heads, own in zip(q, k, strict=True)
        ]
        return torch.stack([torch.cat(scores).amax(0) for scores in by_head])
    return _pooled_scores(q, k, rule.queries, scale)


def choose(scores: Tensor, keep: int, rule: Rule) -> Tensor:
    """The positions [kv_heads, keep] of the sinks, the window and the best other keys. The earlier wins a tie."""
    kv_heads, past = scores.shape
    every = torch.arange(past, device=scores.device).expand(kv_heads, past)
    ranked = scores[:, rule.sinks : past - rule.window].argsort(descending=True, stable=True) + rule.sinks
    best = ranked[:, : keep - rule.sinks - rule.window].sort().values
    return torch.cat((every[:, : rule.sinks], best, every[:, past - rule.window :]), 1)


def draws(past: int, most_weight: int, device: torch.device) -> Tensor:
    """-log(u) for each earlier key, up to log(most_weight).

    u is spread evenly between 0 and 1. It depends on the key's distance alone, so each run has the same draws.
    """
    step = torch.arange(-past, 0, device=device) * DRAW_STEP % DRAWS
    return -((step + 0.5) / DRAWS).clamp(min=1 / most_weight).log()


def sample(scores: Tensor, keep: int, rule: Rule, most_weight: int) -> tuple[Tensor, Tensor]:
    """The kept positions, and the log of how many keys each stands for. Both are [kv_heads, keep].

    This is priority sampling. A key's priority is its score plus a draw, and the highest priorities are kept.
    The lowest of those is the bar. A key that scores above the bar is always kept, and stands for itself.
    One that scores d below it is kept with a chance of exp(-d), and so stands for exp(d) keys.
    """
    drawn = draws(scores.shape[1], most_weight, scores.device)
    priorities = scores + drawn
    kept = choose(priorities, keep, rule)
    log_weights = scores.new_zeros(kept.shape)
    if keep > rule.sinks + rule.window:
        middle = slice(rule.sinks, keep - rule.window)
        own = priorities.gather(1, kept[:, middle])
        below = own.amin(1, keepdim=True) - own + drawn[kept[:, middle]]
        log_weights[:, middle] = torch.where(below > 0, below, 0)
    return kept, log_weights


def _gather(k: Tensor, v: Tensor, kept: Tensor, past: int, log_weights: Tensor | None) -> Seen:
    """The kept keys, and the chunk's own."""
    k, v = (torch.cat((x.take_along_dim(kept[..., None], 1), x[:, past:]), 1) for x in (k, v))
    return Seen(k, v, log_weights)


def _block_means(x: Tensor, blocks: int) -> Tensor:
    return _wide(x[:, : blocks * BLOCK]).unflatten(1, (blocks, BLOCK)).mean(2).to(x.dtype)


def _log_weights_of_means(kept: Tensor, log_weights: Tensor, past: int) -> Tensor:
    """[kv_heads, whole blocks]. The keys after the last whole block count towards it."""
    blocks = past // BLOCK
    covered = log_weights.new_zeros(len(kept), past).scatter(1, kept, log_weights.exp())
    left = (1 - covered[:, : blocks * BLOCK]).unflatten(1, (blocks, BLOCK)).sum(2)
    left[:, -1] += (1 - covered[:, blocks * BLOCK :]).sum(1)
    return left.clamp(min=TINY).log()


def select(q: Tensor, k: Tensor, v: Tensor, keep: int, rule: Rule, scale: float) -> Seen:
    """What a chunk sees of k and v, whose last rows are its own.

    The paper's rule keeps the best keys, which then take the dropped keys' share of the softmax too.
    The other rules give that share back. Keys that score a little too low are sampled, and count several times.
    Each block's mean key and value count for as many of the block's keys as are still missing.
    """
    past = k.shape[1] - q.shape[2]
    scores = key_scores(q, k[:, :past], rule, scale)
    if rule.paper:
        return _gather(k, v, choose(scores, keep, rule), past, None)
    kept, log_weights = sample(scores, keep, rule, MOST_WEIGHT)
    seen = _gather(k, v, kept, past, log_weights)
    if not (blocks := past // BLOCK):
        return seen
    return Seen(
        torch.cat((_block_means(k, blocks), seen.k), 1),
        torch.cat((_block_means(v, blocks), seen.v), 1),
        torch.cat((_log_weights_of_means(kept, log_weights, past), log_weights), 1),
    )


def attend(q: Tensor, seen: Seen, softmax: Softmax) -> Tensor:
    """Causal attention of q [kv_heads, group, n, dim]."""
    n, keys = q.shape[2], seen.k.shape[1]
    scores = softmax.scale * (_wide(q) @ _wide(seen.k)[:, None].mT)
    if softmax.softcap is not None:
        scores = softmax.softcap * torch.tanh(scores / softmax.softcap)
    if seen.log_weights is not None:
        scores = scores + F.pad(seen.log_weights, (0, keys - seen.log_weights.shape[1]))[:, None, None]
    scores = scores.masked_fill(torch.ones(n, keys, dtype=torch.bool, device=q.device).triu(keys - n + 1), -math.inf)
    if softmax.sink_logits is not None:
        scores = torch.cat((scores, softmax.sink_logits.view(*q.shape[:2], 1, 1).expand(-1, -1, n, 1)), -1)
    return (scores.softmax(-1)[..., :keys] @ _wide(seen.v)[:, None]).to(q.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, rule: Rule, softmax: Softmax, to_come: int = 0) -> Tensor:
    """One sequence: q [heads, queries, dim] holds the last rows of k and v, [kv_heads, keys, dim]."""
    queries, keys = q.shape[1], k.shape[1]
    sparse, keep = rule.sparse_queries(queries, to_come), rule.keys_for(keys + to_come)
    grouped = q.unflatten(0, (len(k), -1))
    out = q.new_empty(*grouped.shape[:3], v.shape[-1])
    for first, last in ((0, sparse), (sparse, queries)):
        for start in range(first, last, rule.chunk):
            stop = min(start + rule.chunk, last)
            past = keys - queries + start
            chunk = grouped[:, :, start:stop]
            seen = Seen(k[:, : past + stop - start], v[:, : past + stop - start])
            if start < sparse and past > rule.break_even * keep:
                seen = select(chunk, seen.k, seen.v, keep, rule, softmax.scale)
            out[:, :, start:stop] = attend(chunk, seen, softmax)
    return out.flatten(0, 1)


def two_bits(k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The whole pages of k [kv_heads, keys, dim] as base + step * code. Each channel of a page has four equal bins."""
    pages = k[:, : k.shape[1] // INDEXED * INDEXED].float().unflatten(1, (-1, INDEXED))
    low, high = pages.aminmax(dim=2, keepdim=True)
    step = (high / 4 - low / 4).bfloat16().float()
    base = (low + step / 2).bfloat16().float()
    return base, step, torch.stack([pages - base > step * bound for bound in (0.5, 1.5, 2.5)]).sum(0)


def index_rows(k: Tensor) -> Tensor:
    """int32 [kv_heads, pages, words]: for each 16 channels, a word of codes for each key; then each channel's bf16
    step and base, in the high and the low half of a word."""
    base, step, codes = two_bits(F.pad(k, (0, -k.shape[2] % 16)))
    words = (codes.unflatten(3, (-1, 16)) << 2 * torch.arange(16, device=k.device)).sum(4).int().mT.flatten(2)
    return torch.cat((words, (step.view(torch.int32) | base.view(torch.int32) >> 16 & 0xFFFF)[:, :, 0]), 2)


def _indexed_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """The pooled rule's scores for q [kv_heads, group, dim], from two-bit keys. The last page's are 0."""
    past = k.shape[1]
    base, step, codes = two_bits(k)
    probes = scale * _wide(q)
    rough = (base + step * codes).flatten(1, 2).to(probes)
    spaced = _wide(k[:, torch.arange(SAMPLED_KEYS, device=q.device) * past // SAMPLED_KEYS])
    scores = (probes @ rough.mT - (probes @ spaced.mT).logsumexp(-1, keepdim=True)).amax(1)
    return F.pad(scores, (0, past - scores.shape[1]))


def decode(q: Tensor, k: Tensor, v: Tensor, rule: Rule, softmax: Softmax) -> Tensor:
    """One sequence's new token, q [heads, 1, dim].

    A single query's scores are close to its attention, so the sample alone stands for the dropped keys.
    """
    grouped = q.unflatten(0, (len(k), -1))
    past = k.shape[1] - 1
    seen = Seen(k, v)
    if past > rule.least:
        scores = _indexed_scores(grouped[:, :, 0], k[:, :past], softmax.scale)
        kept, log_weights = sample(scores, rule.least, rule, MOST_DECODED_WEIGHT)
        seen = _gather(k, v, kept, past, log_weights)
    return attend(grouped, seen, softmax).flatten(0, 1)
