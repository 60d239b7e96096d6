"""`quoka_paged_attention`: validation and dispatch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from centrifuge._quoka import reference
from centrifuge._quoka.checks import PrefillVariant
from centrifuge._quoka.launching import launch
from centrifuge._quoka.op import OPTIONS, check_inputs, wants_gradient
from centrifuge._quoka.options import ALL, BUDGET, CHUNK, MAX_KEYS, Rule, rule_of, split_queries
from centrifuge._quoka.planning import Plan, plan_paged, tuned
from centrifuge._quoka.reference import Softmax
from centrifuge._runtime import backends, private
from centrifuge._runtime.inputs import check_options
from centrifuge._runtime.library import define, is_unobserved


def _indices(name: str, x: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64; got {x.dtype}")
    if x.shape != shape or x.device != like.device:
        raise ValueError(f"{name} must be {list(shape)} on {like.device}; got {list(x.shape)} on {x.device}")
    return x


def _require(holds: Tensor, message: str) -> None:
    """Raises unless the condition holds.

    On a GPU this is a device-side assertion, as PyTorch's own indexing has: reading it would stall the host.
    """
    if not holds.is_cpu:
        private.assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def check_contents(tokens: int, starts: Tensor, keys: Tensor, table: Tensor, cache: Tensor, longest: int) -> None:
    (blocks, page), queries = cache.shape[:2], starts.diff()
    _require((starts >= 0) & (starts <= tokens), f"query_starts must lie within the {tokens} rows of q")
    _require(
        (queries >= 0) & (queries <= keys) & (keys <= longest),
        "query_starts must not fall, and each of seq_lens must cover its queries and fit block_table and max_seq_len",
    )
    unused = torch.arange(0, table.shape[1] * page, page, device=table.device) >= keys[:, None]
    _require(unused | ((table >= 0) & (table < blocks)), f"block_table must name blocks from 0 to {blocks - 1}")


@dataclass
class PagedPrefill:
    """Attention for one ragged batch, whose indices are known to be sound. Layers may share it, and so its plan.

    With `end_to_end`, the cache is [tokens, 1, heads, dim], and the table has one column: where a sequence begins.
    """

    rule: Rule
    table: Tensor
    starts: Tensor
    keys: Tensor
    prompts: Tensor | None
    longest: int
    end_to_end: bool = False
    plan: Plan | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax: Softmax, backend: str) -> None:
        rule, table, starts, keys, page = self.rule, self.table, self.starts, self.keys, k.shape[1]
        by_head = q[None].transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        variant = PrefillVariant.of(*by_head, rule, softmax, page=MAX_KEYS if self.end_to_end else page)
        backend = backends.choose(backend, q.device, variant)
        if backend != "reference":
            if self.end_to_end:  # a page begins at every token, and is longer than any sequence
                page, (k, v) = (
                    MAX_KEYS,
                    (x.as_strided(x.shape, (x.stride(0), x.stride(0), *x.stride()[2:])) for x in (k, v)),
                )
            lengths = starts, keys, self.prompts
            self.plan = self.plan or plan_paged(rule, len(q), *lengths, table, page, self.longest, backend)
            q, k, v, out = (x.transpose(1, 2) for x in (q[None], k, v, out[None]))
            launch(backend, q, k, v, out, replace(self.plan, rule=rule), softmax)
            return
        with torch.autocast(q.device.type, enabled=False):
            for i, length in enumerate(keys.tolist()):
                rows, blocks = slice(*starts[i : i + 2].tolist()), table[i, : -(-length // page)]
                blocks = blocks + torch.arange(length, device=q.device) if self.end_to_end and length else blocks
                own_k, own_v = (cache[blocks].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
                to_come = 0 if self.prompts is None else int(self.prompts[i]) - length
                inputs = q[rows].transpose(0, 1), own_k, own_v
                out[rows] = reference.attention(*inputs, rule, softmax, to_come).transpose(0, 1)


def _attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *others: Any) -> None:
    table, starts, keys, prompts, longest, scale, softcap, backend, *rule = others
    backends.check_device(backend, q.device, q.dtype)
    chosen = tuned(rule_of(*rule), backend, q.device)
    check_contents(len(q), starts, keys, table, k, longest)
    if len(table) and len(q):
        softmax = Softmax(q.shape[2] ** -0.5 if scale is None else scale, softcap)
        PagedPrefill(chosen, table, starts, keys, prompts, longest)(q, k, v, out, softmax, backend)


_ATTENTION = define(
    "_quoka_paged_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor table, Tensor starts, Tensor keys, Tensor? prompts, "
    f"SymInt longest, {OPTIONS}) -> ()",
    _attention,
    lambda *_: None,
)


def quoka_paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    budget: int | float = BUDGET,
    *,
    chunk: int = CHUNK,
    queries: int | Sequence[int] | None = None,
    sinks: int | None = None,
    window: int | None = None,
    dense_tail: int | None = None,
    rule: str = ALL,
    scale: float | None = None,
    softcap: float | None = None,
    prompt_lens: Tensor | None = None,
    max_seq_len: int | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`quoka_attention` for a ragged batch over a paged cache. A sequence with one query, a decode, is exact.

    Args:
        q: [tokens, heads, dim], the new tokens of each sequence in turn.
        k_cache, v_cache: [blocks, block_size, kv_heads, dim] with any strides, the new tokens included.
        block_table: [sequences, most blocks], each sequence's blocks. Entries past its length are not read.
        query_starts: [sequences + 1], where each sequence's rows of q begin, and where the last ends.
        seq_lens: [sequences], the tokens that each has in the cache.
        prompt_lens: [sequences], each prompt's whole length. With it, only a prompt's last call pays for
            the dense tail, and tokens after the prompt (speculative ones) are exact.
        max_seq_len: a bound on `seq_lens`, which saves work where the table is much wider than needed.
        out: [tokens, heads, dim] to write into. Rows outside all sequences are left as they are, or else zero.

    The other arguments are those of `quoka_attention`.
    """

    def describe() -> str:
        return f"q {list(q.shape)}, k_cache {list(k_cache.shape)}, v_cache {list(v_cache.shape)}"

    if (q.dim(), k_cache.dim(), v_cache.dim()) != (3, 4, 4) or not k_cache.shape[1]:
        raise ValueError(f"q must be [tokens, heads, dim], and caches [blocks, size, kv_heads, dim]; got {describe()}")
    if block_table.dim() != 2:
        raise ValueError(f"block_table must be [sequences, most blocks]; got {list(block_table.shape)}")
    by_head, k, v = q.transpose(0, 1)[None], k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    check_inputs(by_head, k, v, describe)
    check_options(scale, None, softcap)
    if wants_gradient(q, k, v):
        raise RuntimeError("QuoKA attention has no gradient; call it under torch.no_grad() or torch.inference_mode().")
    (count, width), page, shape = block_table.shape, k_cache.shape[1], (*q.shape[:2], v.shape[3])
    table = _indices("block_table", block_table, (count, width), q)
    starts = _indices("query_starts", query_starts, (count + 1,), q).long()
    keys = _indices("seq_lens", seq_lens, (count,), q).long()
    prompts = None if prompt_lens is None else _indices("prompt_lens", prompt_lens, (count,), q).long()
    if max_seq_len is not None and (not isinstance(max_seq_len, int) or max_seq_len < 0):
        raise ValueError(f"max_seq_len must be a count of tokens, as an int; got {max_seq_len!r}")
    longest = min(width * page, MAX_KEYS if max_seq_len is None else max_seq_len, MAX_KEYS)
    if out is None:
        out = q.new_zeros(shape)
    elif (out.shape, out.dtype, out.device) != (shape, q.dtype, q.device) or (out.numel() and 0 in out.stride()):
        raise ValueError(f"out must be {list(shape)} in {q.dtype} on {q.device}, with memory for each element")
    common, each = split_queries(queries, q.shape[1])
    options = scale, softcap, backend, budget, chunk, common, sinks, window, dense_tail, rule, each
    attend = _attention if is_unobserved(q) else _ATTENTION
    attend(q, k_cache, v_cache, out, table, starts, keys, prompts, longest, *options)
    return out
