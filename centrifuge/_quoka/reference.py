"""QuoKA attention in plain PyTorch, one sequence and one chunk at a time. The kernels must agree with it."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._quoka.options import INDEXED, Rule

SAMPLED_KEYS = 128  # of which a pooled probe's softmax denominator is taken
TINY = 1e-12  # the least length that a vector is divided by


@dataclass(frozen=True)
class Softmax:
    """How products of queries and keys become weights."""

    scale: float
    softcap: float | None = None
    sink_logits: Tensor | None = None  # [heads]: a score that takes weight and has no value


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
    sample = torch.arange(SAMPLED_KEYS, device=q.device) * k.shape[1] // SAMPLED_KEYS
    return (logits - logits[..., sample].logsumexp(-1, keepdim=True)).amax(1)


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


def attend(q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
    """Causal attention of q [kv_heads, group, n, dim], which holds the last rows of k and v."""
    n, keys = q.shape[2], k.shape[1]
    scores = softmax.scale * (_wide(q) @ _wide(k)[:, None].mT)
    if softmax.softcap is not None:
        scores = softmax.softcap * torch.tanh(scores / softmax.softcap)
    scores = scores.masked_fill(torch.ones(n, keys, dtype=torch.bool, device=q.device).triu(keys - n + 1), -math.inf)
    if softmax.sink_logits is not None:
        scores = torch.cat((scores, softmax.sink_logits.view(*q.shape[:2], 1, 1).expand(-1, -1, n, 1)), -1)
    return (scores.softmax(-1)[..., :keys] @ _wide(v)[:, None]).to(q.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, rule: Rule, softmax: Softmax, to_come: int = 0) -> Tensor:
    """One sequence: q [heads, queries, dim] holds the last rows of k and v, [kv_heads, keys, dim]."""
    queries, keys = q.shape[1], k.shape[1]
    sparse, keep = rule.sparse_queries(queries, to_come), rule.keys_for(keys + to_come)
    grouped = q.unflatten(0, (len(k), -1))
    out = q.new_empty(*grouped.shape[:3], v.shape[-1])
    for first, last in ((0, sparse), (sparse, queries)):
        for start in range(first, last, rule.chunk):
            stop, past = min(start + rule.chunk, last), keys - queries + start
            chunk, seen = grouped[:, :, start:stop], [x[:, : past + stop - start] for x in (k, v)]
            if start < sparse and past > rule.break_even * keep:
                kept = choose(key_scores(chunk, k[:, :past], rule, softmax.scale), keep, rule)[..., None]
                seen = [torch.cat((x.take_along_dim(kept, 1), x[:, past:]), 1) for x in seen]
            out[:, :, start:stop] = attend(chunk, seen[0], seen[1], softmax)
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


def decode(q: Tensor, k: Tensor, v: Tensor, rule: Rule, softmax: Softmax) -> Tensor:
    """One sequence's new token, q [heads, 1, dim]: the pooled rule, on two-bit keys but for the sample."""
    grouped, past, seen = q.unflatten(0, (len(k), -1)), k.shape[1] - 1, [k, v]
    if past > rule.least:
        base, step, codes = two_bits(k[:, :past])
        rough, probes = _wide((base + step * codes).flatten(1, 2)), softmax.scale * _wide(grouped[:, :, 0])
        sample = _wide(k[:, torch.arange(SAMPLED_KEYS, device=q.device) * past // SAMPLED_KEYS])
        scores = (probes @ rough.to(probes).mT - (probes @ sample.mT).logsumexp(-1, keepdim=True)).amax(1)
        kept = choose(F.pad(scores, (0, past - scores.shape[1])), rule.least, rule)[..., None]
        seen = [torch.cat((x.take_along_dim(kept, 1), x[:, past:]), 1) for x in seen]
    return attend(grouped, seen[0], seen[1], softmax).flatten(0, 1)
