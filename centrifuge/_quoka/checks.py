"""The checks that QuoKA's kernels must pass. Each has the user's heads, rule and layout, on a short sequence."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._quoka import planning, reference
from centrifuge._quoka.launching import index_keys, launch
from centrifuge._quoka.options import ALL, INDEXED, LEAST_DECODED, Rule, decode_rule
from centrifuge._quoka.planning import Plan
from centrifuge._quoka.reference import Softmax
from centrifuge._runtime.proofs.trial import Trial
from centrifuge._runtime.proofs.variant import Variant

_PAST = 300  # keys before the first query: more than one block of means
_BUDGET, _SINKS, _WINDOW = 64, 4, 24
_LONGEST_CHUNK, _SECOND_CHUNK, _TAIL = 128, 22, 16
_PADDING = 5
_MOST_KEPT = 2048  # from which the kernel that chooses keys stays the same
_DRAWS = 8


def _rounded_budget(budget: int) -> int:
    return min(1 << (budget - 1).bit_length(), _MOST_KEPT)


def _for_budget(plan: Plan, budget: int) -> Plan:
    """These two only bound the sizes, but they pick the variant of the kernel that chooses keys."""
    return replace(plan, longest=max(plan.longest, budget), most_kept=max(plan.most_kept, budget))


def _errors(got: Tensor, want: Tensor, kv_heads: int) -> Tensor:
    """The relative error for each KV head, of [heads, queries, dim]."""
    got, want = (x.double().reshape(kv_heads, -1) for x in (got, want))
    return (got - want).norm(dim=1) / want.norm(dim=1)


@dataclass(frozen=True)
class _Sparse(Variant):
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    budget: int  # rounded up to a power of 2
    capped: bool = False
    sinks: bool = False  # it has sink logits
    padded: bool = False
    page: int = 0  # the tokens in a block of a paged cache

    @classmethod
    def like(cls, q: Tensor, k: Tensor, v: Tensor, budget: int, softmax: Softmax, **others: object) -> Self:
        """All three are [outer, heads, rows, dim]."""
        sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3], _rounded_budget(budget)
        options = softmax.softcap is not None, softmax.sink_logits is not None
        return cls(q.dtype, *sizes, *options, **others)  # type: ignore[arg-type]

    @property
    def head_size(self) -> int:
        return max(self.dim, self.value_dim)

    def _inputs(self, trial: Trial, queries: int) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """q, k, v and the sink logits of one sequence."""
        q = trial.randn(self.heads, queries, self.dim, dtype=self.dtype)
        k = trial.randn(self.kv_heads, _PAST + queries, self.dim, dtype=self.dtype)
        v = trial.randn(self.kv_heads, _PAST + queries, self.value_dim, dtype=self.dtype)
        return q, k, v, 3 + trial.randn(self.heads) if self.sinks else None

    def _softmax(self, sink_logits: Tensor | None) -> Softmax:
        return Softmax(self.dim**-0.5, 2.0 if self.capped else None, sink_logits)

    def _for_reference(self, *tensors: Tensor) -> list[Tensor]:
        """Which keys are kept depends on how the probes are rounded, so 16 bits stay as they are."""
        return [x.double() if self.dtype == torch.float32 else x for x in tensors]

    def _laid_out(self, x: Tensor) -> Tensor:
        """[kv_heads, keys, dim] as the kernels get it. The blocks of a paged cache lie in reverse order."""
        if not self.page:
            return F.pad(x, (0, 0, _PADDING * self.padded, 0))[None]
        size = min(self.page, x.shape[1])
        return F.pad(x, (0, 0, 0, -x.shape[1] % size)).unflatten(1, (-1, size)).transpose(0, 1).flip(0).contiguous()

    def _block_table(self, k: Tensor) -> Tensor:
        return torch.arange(len(k), dtype=torch.int32, device=k.device).flip(0)[None]

    def _key_mask(self, k: Tensor) -> Tensor | None:
        return torch.arange(k.shape[2], device=k.device)[None] >= _PADDING if self.padded else None

    def _draw(self, backend: str, trial: Trial) -> Tensor:
        """The errors on new inputs, for each part of the output that has a choice of keys to itself."""
        raise NotImplementedError

    def error(self, backend: str, trial: Trial) -> float:
        """Rounding may settle a near tie between two keys either way. So each part must be right in one of several
        draws. A fault shows in all of them.
        """
        least = torch.tensor(math.inf, device=trial.device)
        for _ in range(_DRAWS):
            least = least.minimum(self._draw(backend, trial))  # which keeps a NaN
            if not least.max() > self.tolerance(backend, trial.device):
                break
        return float(least.max())


@dataclass(frozen=True)
class PrefillVariant(_Sparse):
    kernel = "QuoKA prefill"

    rule: str = ALL
    chunk: int = 0
    probes: tuple[int, ...] = ()  # of each head of the KV head that has most; or one number for all

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor, rule: Rule, softmax: Softmax, **layout: int) -> Self:
        group = q.shape[1] // k.shape[1]
        each = rule.head_queries
        probes = max((each[i : i + group] for i in range(0, len(each), group)), key=sum, default=(rule.queries,))
        own = {"rule": rule.name, "chunk": rule.chunk, "probes": tuple(sorted(probes))}
        return cls.like(q, k, v, rule.least, softmax, **own, **layout)

    def _rule(self) -> Rule:
        fewest = self.probes[0]
        rule = Rule(_BUDGET, self.chunk, fewest, _SINKS, _WINDOW, _TAIL, self.rule == "paper")
        if len(self.probes) > 1:
            return rule.with_queries(self.probes + (fewest,) * (self.heads - len(self.probes)))
        return replace(rule, all_queries=self.rule == ALL)

    def _attend(self, backend: str, q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor | None) -> Tensor:
        queries = q.shape[2]
        keys = _PAST + queries
        if self.page:
            starts, lengths = (torch.tensor(x, device=q.device) for x in ([0, queries], [keys]))
            layout = self._block_table(k), self.page, keys
            plan = planning.plan_paged(self._rule(), queries, starts, lengths, None, *layout, backend)
        else:
            plan = planning.plan_batch(self._rule(), q, k.shape[2], self._key_mask(k), 0, backend)
        out = q.new_empty(*q.shape[:3], self.value_dim)
        launch(backend, q, k, v, out, _for_budget(plan, self.budget), self._softmax(sink_logits))
        return out[0]

    def _draw(self, backend: str, trial: Trial) -> Tensor:
        """Two chunks that select, if they are no longer than usual, and a dense tail."""
        parts = min(self.chunk, _LONGEST_CHUNK), min(self.chunk, _SECOND_CHUNK), _TAIL
        q, k, v, sink_logits = self._inputs(trial, sum(parts))
        got = trial.run(self._attend, backend, q[None], self._laid_out(k), self._laid_out(v), sink_logits)
        q, k, v = self._for_reference(q, k, v)
        want = reference.attention(q, k, v, self._rule(), self._softmax(sink_logits))
        pairs = zip(got.split(parts, 1), want.split(parts, 1), strict=True)
        return torch.cat([_errors(*pair, self.kv_heads) for pair in pairs])


@dataclass(frozen=True)
class DecodeVariant(_Sparse):
    kernel = "QuoKA decoding"

    def _attend(self, backend: str, q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor | None) -> Tensor:
        keys = k.shape[2] if self.padded else _PAST + 1
        chunks, table = planning.plan_step(1, keys, self._key_mask(k), LEAST_DECODED, q.device)
        if self.page:
            table = self._block_table(k)
        index = q.new_zeros(*k.shape[:2], k.shape[2] // INDEXED, planning.row_words(self.dim), dtype=torch.int32)
        plan = Plan(decode_rule(LEAST_DECODED), chunks, keys, LEAST_DECODED - 1, table, self.page, index)
        pages = torch.tensor([[0, _PAST // INDEXED]], dtype=torch.int32, device=q.device)
        index_keys(backend, k, index, pages, plan)
        out = q.new_empty(*q.shape[:3], self.value_dim)
        launch(backend, q, k, v, out, _for_budget(plan, self.budget - 1), self._softmax(sink_logits))
        return out[0]

    def _draw(self, backend: str, trial: Trial) -> Tensor:
        q, k, v, sink_logits = self._inputs(trial, 1)
        got = trial.run(self._attend, backend, q[None], self._laid_out(k), self._laid_out(v), sink_logits)
        q, k, v = self._for_reference(q, k, v)
        want = reference.decode(q, k, v, decode_rule(LEAST_DECODED), self._softmax(sink_logits))
        return _errors(got, want, self.kv_heads)
