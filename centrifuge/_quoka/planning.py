"""QuoKA's options, and the table of chunks that its kernels work through."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from centrifuge._quoka.options import BLOCK, MAX_KEYS, MOST_DECODED_WEIGHT, MOST_WEIGHT, Rule
from centrifuge._runtime import backends
from centrifuge.kernels import _tuning

# Counted from the work and the launches of each side, for a GPU that has no tuning table. At the second, the rule
# "all" saves as much work as "pooled" does at the first.
_GPU_CROSSOVER, _GPU_CROSSOVER_OF_ALL = 6144, 9216


@functools.lru_cache(maxsize=64)
def _with_crossover(rule: Rule, tokens: int, share: bool) -> Rule:  # `share` tells budget=1 from budget=1.0
    return dataclasses.replace(rule, exact_up_to=tokens)


def tuned(rule: Rule, backend: str, device: torch.device) -> Rule:
    """The rule with this device's crossover.

    On a GPU, `auto` leaves to dense attention the prompts that it would finish sooner.
    """
    if backend != "auto" or backends.native_to(device) == "cpu":
        return rule
    if rule.all_queries:
        tokens = _tuning.setting(device, "quoka.crossover.all", _GPU_CROSSOVER_OF_ALL)
    else:
        tokens = _tuning.setting(device, "quoka.crossover", _GPU_CROSSOVER)
    return _with_crossover(rule, tokens, isinstance(rule.budget, float))


def keeps_all(rule: Rule, queries: int, keys: int, to_come: int, padded: bool = False) -> bool:
    """Whether a call leaves no key out. With padding the lengths are upper bounds, and False means "maybe not"."""
    sparse = rule.sparse_queries(queries, to_come)
    if padded:
        return not sparse or keys + to_come <= rule.exact_up_to or keys - 1 <= rule.break_even * rule.least
    past = keys - queries + (sparse - 1) // rule.chunk * rule.chunk  # of the last chunk that may select
    return not sparse or past <= rule.break_even * rule.keys_for(keys + to_come)


@dataclass(frozen=True)
class Plan:
    """A call's chunks, in order of sequence and position, and where their tokens lie.

    A row of `chunks` is (sequence, past, count, keep, shift): `count` queries that follow `past` keys and keep `keep`
    of them. Spare rows are zero. Positions count a sequence's real tokens, and position j lies at:

    | `table`            | k and v                              | q and out                     |
    |--------------------|--------------------------------------|-------------------------------|
    | None               | [sequence, :, j]                     | [sequence, :, j + shift]      |
    | set, `page` is 0   | [sequence, :, table[sequence, j]]    | the same column, plus `shift` |
    | set, with a `page` | [table[sequence, j // page], :, j % page] | [0, :, j + shift]        |
    """

    rule: Rule
    chunks: Tensor  # [at least the number of chunks, 5] int32
    longest: int  # no sequence has more keys
    most_kept: int  # no chunk that selects keeps more keys
    table: Tensor | None = None  # int32
    page: int = 0
    index: Tensor | None = None  # for decoding: int32 [outer, kv_heads, pages, words], with the outer axis of k

    @property
    def block(self) -> int:
        """The keys that one mean is taken over, or 0 for no means."""
        return 0 if self.rule.paper or self.index is not None else BLOCK

    @property
    def most_weight(self) -> int:
        """The most keys that a kept key stands for. At 1, nothing is sampled."""
        if self.rule.paper:
            return 1
        return MOST_WEIGHT if self.index is None else MOST_DECODED_WEIGHT


def _chunks(rule: Rule, rows: int, lengths: Tensor | tuple[int, ...], device: torch.device, backend: str) -> Tensor:
    """`Rule.sparse_queries` and `Rule.keys_for` for all sequences at once, on the device, with no synchronisation.

    `lengths` [4, sequences] has their queries, keys, tokens to come and shifts. For sequences that are all alike, it
    may be their count, and then the first three of these.
    """
    if backend == "triton":
        from centrifuge.kernels.quoka._chunks import chunks

        return chunks(rule, rows, lengths, device)
    if isinstance(lengths, tuple):
        lengths = torch.tensor([*lengths[1:], lengths[1] - lengths[2]], device=device)[:, None].expand(4, lengths[0])
    queries, keys, to_come, shift = lengths.unbind()
    sparse = (queries + to_come - rule.dense_tail).clamp(min=0).minimum(queries) * (queries > 1)
    prompt = keys + to_come
    keep = torch.full_like(keys, rule.least)
    if isinstance(rule.budget, float):
        keep = keep.maximum((prompt.double() * rule.budget).ceil().long())
    if rule.exact_up_to:
        keep = torch.where(prompt <= rule.exact_up_to, keys, keep)
    # Each sequence has two stretches, one that selects and one that is exact.
    stretches = torch.stack(
        (keys - queries, sparse, keep, shift, keys - queries + sparse, queries - sparse, keys, shift)
    )
    stretches = stretches.T.reshape(-1, 4)
    counts = (stretches[:, 1] + (rule.chunk - 1)) // rule.chunk
    ends, row = counts.cumsum(0), torch.arange(rows, device=keys.device)
    which = torch.searchsorted(ends[:-1], row, right=True)
    first, length, keep, shift = stretches[which].unbind(1)
    done = (row - (ends - counts)[which]) * rule.chunk
    past, count = first + done, (length - done).clamp(max=rule.chunk)
    keep = torch.where(past > rule.break_even * keep, keep, past)
    return (torch.stack((which // 2, past, count, keep, shift), 1) * (count > 0)[:, None]).int()


def _most_kept(rule: Rule, longest: int, prompt: int) -> int:
    return min(longest, dataclasses.replace(rule, exact_up_to=0).keys_for(prompt))


def plan_batch(rule: Rule, q: Tensor, keys: int, key_mask: Tensor | None, to_come: int, backend: str) -> Plan:
    """The table of chunks for a batch in SDPA's layout."""
    batch, queries, table = q.shape[0], q.shape[2], None
    lengths: Tensor | tuple[int, ...] = batch, queries, keys, to_come
    if key_mask is not None:
        same = (torch.full((batch,), x, device=q.device) for x in (to_come, queries - keys))
        lengths = torch.stack((key_mask[:, keys - queries :].sum(1), key_mask.sum(1), *same))
        table = (~key_mask).to(torch.uint8).argsort(stable=True).int().contiguous()
    chunks = _chunks(rule, batch * (queries // rule.chunk + 2), lengths, q.device, backend)
    return Plan(rule, chunks, keys, _most_kept(rule, keys, keys + to_come), table)


def plan_paged(
    rule: Rule,
    tokens: int,
    starts: Tensor,
    keys: Tensor,
    prompts: Tensor | None,
    table: Tensor,
    page: int,
    longest: int,
    backend: str,
) -> Plan:
    queries, rows = starts.diff(), min(tokens, tokens // rule.chunk + 2 * len(keys))
    to_come = torch.zeros_like(keys) if prompts is None else prompts - keys
    chunks = _chunks(rule, rows, torch.stack((queries, keys, to_come, starts[1:] - keys)).long(), keys.device, backend)
    most_kept = _most_kept(rule, longest, longest if prompts is None else MAX_KEYS)
    return Plan(rule, chunks, longest, most_kept, table.int().contiguous(), page)


def row_words(dim: int) -> int:
    """The number of words in the index for a page of keys."""
    return 48 * -(-dim // 16)


def chunks_of(lengths: Tensor, shifts: Tensor, budget: int) -> Tensor:
    """The rows of a `Plan`, for one query in each sequence that has keys."""
    past, each = (lengths - 1).clamp(min=0), torch.arange(lengths.shape[0], device=lengths.device)
    columns = each, past, lengths > 0, past.clamp(max=budget - 1), shifts
    return torch.stack([x.int() for x in columns], 1)


def plan_step(batch: int, keys: int, key_mask: Tensor | None, budget: int, device: torch.device) -> tuple[Tensor, Any]:
    """The chunks and the table for SDPA's layout. A model's layers share them."""
    if key_mask is None:
        lengths = torch.full((batch,), keys, device=device)
        return chunks_of(lengths, 1 - lengths, budget), None
    counts, place = key_mask.cumsum(1), torch.arange(keys, device=device, dtype=torch.int32).expand(batch, -1)
    table = place.new_zeros(batch, keys + 1).scatter_(1, torch.where(key_mask, counts - 1, keys), place)
    return chunks_of(counts[:, -1], -(place * key_mask).amax(1), budget), table
