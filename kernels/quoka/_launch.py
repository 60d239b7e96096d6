"""Launches the QuoKA kernels: up to six for each wave of chunks, with nothing read back to the host."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from centrifuge.kernels import _tuning
from centrifuge.kernels._launcher import Family, Tiling, dot_precision, family, power_of_2
from centrifuge.kernels.quoka import _index
from centrifuge.kernels.quoka._attend import attend
from centrifuge.kernels.quoka._choose import choose_keys
from centrifuge.kernels.quoka._dropped import average_blocks, weigh_means
from centrifuge.kernels.quoka._probes import all_probes, paper_probes, pooled_probes
from centrifuge.kernels.quoka._scores import score_keys

# Read by their fields, which centrifuge/_quoka/planning.py and reference.py define.
Plan: TypeAlias = Any
Softmax: TypeAlias = Any

WAVE_BYTES = 2**29  # of scores and choices. With 8 KV heads, 32k tokens are one wave and 128k are about ten.
_SPAN = 4096  # keys that one program scores
_MOST_SETS, _MOST_SLOTS = 4096, 128
_INDEXED_SPAN, _SHARES = 512, 16
_SHARES_OF_BLOCKS = 32

# The tilings of scoring and of attention for 16-bit inputs, by padded head size.
_TILINGS = {
    Family.HOPPER: {
        64: (Tiling(128, 64, 4, 4), Tiling(128, 64, 8, 3)),
        128: (Tiling(128, 64, 4, 4), Tiling(128, 64, 8, 3)),
        256: (Tiling(64, 64, 4, 3), Tiling(128, 32, 8, 3)),
        512: (Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2)),
    },
    Family.BLACKWELL: {
        64: (Tiling(128, 64, 8, 4), Tiling(128, 64, 8, 3)),
        128: (Tiling(128, 64, 8, 4), Tiling(128, 64, 8, 3)),
        256: (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
        512: (Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2)),
    },
    Family.OTHER: {
        64: (Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
        128: (Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 3)),
        256: (Tiling(64, 32, 8, 3), Tiling(64, 32, 8, 2)),
        512: (Tiling(32, 16, 8, 2), Tiling(32, 16, 8, 2)),
    },
}


def tilings(dtype: torch.dtype, device: torch.device, padded: int) -> tuple[Tiling, Tiling]:
    if dot_precision(dtype) == "tf32" and padded <= 128:
        return (Tiling(64, 32, 4 if padded <= 64 else 8, 2),) * 2
    if dtype == torch.float32:
        return (Tiling(32 if padded <= 64 else 16, 16, 8, 1),) * 2
    scoring, attending = _TILINGS[family(device)][max(64, padded)]
    return (
        _tuning.setting(device, f"quoka.score.{padded}", scoring),
        _tuning.setting(device, f"quoka.attend.{padded}", attending),
    )


@functools.lru_cache(maxsize=1024)
def _runs(queries: tuple[int, ...], group: int, slots: int, part: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The `Runs` of `pooled_probes`, in whole parts, and the `Used` of `score_keys`."""
    heads = [queries[first : first + group] for first in range(0, len(queries), group)]
    runs = [[(g, n, first) for g, n in enumerate(own) for first in range(0, n, slots)] for own in heads]
    most = math.ceil(max(map(len, runs)) * slots / part) * part // slots
    tables = [[*own, *[(group, 1, 0)] * (most - len(own))] for own in runs], [len(own) * slots for own in runs]
    first, second = (torch.tensor(x, dtype=torch.int32).to(device, non_blocking=True) for x in tables)
    return first, second


def _layout(k: Tensor, plan: Plan) -> tuple[dict[str, int], tuple[Tensor, int]]:
    page = 0 if plan.table is None else plan.page or -1
    shape = {"KV_HEADS": k.shape[1], "DIM": k.shape[3], "PADDED": power_of_2(k.shape[3], 16), "PAGE": page}
    return shape, (plan.chunks, 0) if plan.table is None else (plan.table, 16 * plan.table.shape[1])


def index_keys(k: Tensor, index: Tensor, spans: Tensor, plan: Plan) -> None:
    shape, layout = _layout(k, plan)
    with torch.cuda.device_of(k):
        _index.index_keys[(len(spans) * k.shape[1] * _SHARES,)](
            k, k.stride(), index, index.stride(), spans, layout, SHARES=_SHARES, **shape
        )


class _Means(NamedTuple):
    """The blocks' means, in the order in which `attend` takes them. A rule without means has none of these."""

    slots: Tensor | None = None  # [chunks]: where each chunk's sequence has its means
    keys: Tensor | None = None  # [slots, kv_heads, blocks, padded dim]
    values: Tensor | None = None
    log_weights: Tensor | None = None  # [a wave's chunks * kv_heads, blocks]


class _Selection:
    """The memory of one wave, and the launches that fill it for `attend`."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, tiling: Tiling) -> None:
        rule, kv_heads, dim = plan.rule, k.shape[1], q.shape[3]
        self.q, self.k, self.v = q, k, v
        self.plan = plan
        self.scale = scale
        self.tiling = tiling
        self.precision = dot_precision(q.dtype)
        self.group, self.slots = q.shape[1] // kv_heads, min(power_of_2(rule.queries), _MOST_SLOTS)
        self.count = self.slots if rule.paper else self.slots * power_of_2(self.group)
        self.part, self.runs, self.used = min(self.count, tiling.ROWS), None, None
        self.takes_all = rule.queries == rule.chunk and not rule.paper and plan.index is None
        if self.takes_all:
            self.part = min(power_of_2(rule.chunk * self.group, 16), tiling.ROWS)
            self.slots, self.count = min(self.part, 64), math.ceil(rule.chunk * self.group / self.part) * self.part
        elif rule.head_queries or rule.queries > self.slots:
            self.part, each = max(self.part, self.slots), rule.head_queries or (rule.queries,) * q.shape[1]
            self.runs, self.used = _runs(each, self.group, self.slots, self.part, q.device)
            self.count = self.runs.shape[1] * self.slots
        self.sets = min(power_of_2(2 * plan.most_kept, 128), _MOST_SETS)
        self.shape, self.layout = _layout(k, plan)
        self.width, self.most_kept = (16 * math.ceil(n / 16) for n in (plan.longest, plan.most_kept))
        self.value_shape = {"VALUE_DIM": v.shape[3], "VALUE_PADDED": power_of_2(v.shape[3], 16)}
        self.most_blocks = 16 * math.ceil(plan.longest / plan.block / 16) if plan.block else 0
        self.wave, sequences = self._wave_size()
        rows = self.wave * kv_heads
        self.probes = q.new_empty(rows, self.count, power_of_2(dim, 16))
        self.offsets = q.new_empty(rows, self.count, dtype=torch.float32)
        self.ranks, self.spare, self.chosen = (
            q.new_empty(rows, n, dtype=torch.int32) for n in (self.width, 2 * self.sets, self.most_kept)
        )
        self.kept_weights = None
        if plan.most_weight > 1:
            self.kept_weights = q.new_empty(rows, self.most_kept, dtype=torch.float32)
        self.means = self._room_for_means(sequences) if plan.block else _Means()

    def _wave_size(self) -> tuple[int, int]:
        """How many chunks fit a wave, and how many sequences those can belong to."""
        plan = self.plan
        kv_heads = self.k.shape[1]
        padded = self.shape["PADDED"]
        words = self.width + 2 * self.most_kept + self.most_blocks + 2 * self.sets + self.count * (padded + 1)
        of_chunk = 4 * kv_heads * words
        of_sequence = kv_heads * self.most_blocks * (padded + self.value_shape["VALUE_PADDED"]) * self.k.element_size()
        sequences = len(self.k if plan.table is None else plan.table)
        with_all_sequences = (WAVE_BYTES - sequences * of_sequence) // of_chunk
        with_one_each = WAVE_BYTES // (of_chunk + of_sequence)
        wave = min(len(plan.chunks), max(1, with_all_sequences, with_one_each))
        return wave, min(sequences, wave)

    def _room_for_means(self, sequences: int) -> _Means:
        """Sequences take the slots in turn, so no two of one wave have the same."""
        k = self.k
        owners = self.plan.chunks[:, 0]
        slots = (owners.diff(prepend=owners[:1]) != 0).cumsum(0) % sequences
        return _Means(
            slots,
            k.new_empty(sequences, k.shape[1], self.most_blocks, self.shape["PADDED"]),
            k.new_empty(sequences, k.shape[1], self.most_blocks, self.value_shape["VALUE_PADDED"]),
            k.new_empty(self.wave * k.shape[1], self.most_blocks, dtype=torch.float32),
        )

    def _probe(self, first: int, rows: int) -> None:
        q, k, rule = self.q, self.k, self.plan.rule
        shared = self.plan.chunks, self.layout, self.probes, self.offsets, first
        constants = self.shape | {"GROUP": self.group, "SLOTS": self.slots}
        constants |= {} if self.takes_all else {"QUERIES": rule.queries}
        if self.takes_all:
            tiles = self.count // self.slots
            all_probes[(rows * tiles,)](
                *(q, q.stride(), k, k.stride(), *shared, self.scale),
                **{"TILES": tiles, "STEP": 32, "PRECISION": self.precision, "num_stages": 1} | constants,
                maxnreg=255,  # or the assembler may spill to use fewer
            )
        elif rule.paper:
            chunk = power_of_2(rule.chunk, 16)
            paper_probes[(rows,)](q, q.stride(), *shared, CHUNK=chunk, SLICE=min(32, 4096 // chunk), **constants)
        else:
            heads = self.count // self.slots
            pooled_probes[(rows * heads,)](
                q,
                q.stride(),
                k,
                k.stride(),
                *shared,
                self.scale,
                self.runs,
                HEADS=heads,
                STEP=32,
                num_stages=1,
                maxnreg=255,  # or the assembler may spill to use fewer
                PRECISION=self.precision,
                **constants,
            )

    def _score(self, first: int, chunks: int) -> None:
        rule, (columns, step, warps, stages) = self.plan.rule, self.tiling
        if (index := self.plan.index) is not None:
            _index.score_indexed[(chunks * self.k.shape[1] * math.ceil(self.width / _INDEXED_SPAN),)](
                *(index, index.stride(), self.plan.chunks, self.layout, self.probes, self.offsets, self.ranks),
                *(self.width, first, rule.sinks, rule.window, self.scale),
                **{"PROBES": self.count, "SPAN": _INDEXED_SPAN, "PRECISION": self.precision} | self.shape,
                MOST_WEIGHT=self.plan.most_weight,
            )
            return
        part = min(self.part, columns)
        together = min(16, columns // part)
        score_keys[(math.ceil(chunks / together) * self.k.shape[1] * math.ceil(self.width / _SPAN),)](
            *(self.k, self.k.stride(), self.plan.chunks, self.layout, self.probes, self.offsets, self.ranks),
            *(self.width, first, chunks, rule.sinks, rule.window, 1.0 if rule.paper else self.scale, self.used),
            **{"PAPER": rule.paper, "PROBES": self.count, "TOGETHER": together, "PART": part, "SPAN": _SPAN},
            **{"STEP": step, "num_warps": warps, "num_stages": stages, "PRECISION": self.precision} | self.shape,
            maxnreg=255
            if (self.takes_all or self.runs is not None) and warps <= 8
            else None,  # or the assembler may spill to use fewer
        )

    def choose(self, first: int, chunks: int) -> None:
        rule, kv_heads = self.plan.rule, self.k.shape[1]
        if self.plan.most_kept > rule.sinks + rule.window:
            self._probe(first, chunks * kv_heads)
            self._score(first, chunks)
        choose_keys[(chunks * kv_heads,)](
            *(self.plan.chunks, self.ranks, self.spare, self.chosen, self.kept_weights, self.width, self.most_kept),
            *(first, rule.sinks, rule.window),
            **{"KV_HEADS": kv_heads, "SETS": self.sets, "num_warps": 4 if self.sets < 2048 else 8},
            MOST_WEIGHT=self.plan.most_weight,
            ADDS_DRAWS=self.plan.most_weight > 1 and self.plan.index is None,
            maxnreg=128,  # or the assembler may spill to stay within 64
        )
        if self.plan.block:
            self._fill_means(first, chunks)

    def _fill_means(self, first: int, chunks: int) -> None:
        k, v = self.k, self.v
        plan = self.plan
        means = self.means
        average_blocks[(chunks * k.shape[1] * _SHARES_OF_BLOCKS,)](
            *(k, k.stride(), v, v.stride(), plan.chunks, self.layout),
            *(means.slots, means.keys, means.values, self.most_blocks, first),
            **self.shape | self.value_shape,
            BLOCK=plan.block,
            SHARES=_SHARES_OF_BLOCKS,
        )
        weigh_means[(chunks * k.shape[1],)](
            *(plan.chunks, self.chosen, self.kept_weights, means.log_weights, self.most_kept, self.most_blocks, first),
            KV_HEADS=k.shape[1],
            BLOCK=plan.block,
        )


def attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, plan: Plan, softmax: Softmax) -> None:
    """Fills the rows of `out` that the plan names. All tensors are [outer, heads, rows, dim], with any strides."""
    with torch.cuda.device_of(q):
        scoring, tiling = tilings(q.dtype, q.device, power_of_2(max(q.shape[3], v.shape[3]), 16))
        selection = _Selection(q, k, v, plan, float(softmax.scale), scoring)
        tiling = tiling if plan.index is None else tiling._replace(ROWS=16, num_warps=4)
        tiles = math.ceil(plan.rule.chunk * selection.group / tiling.ROWS)
        constants: dict[str, object] = {"GROUP": selection.group, "BLOCK": plan.block}
        constants |= {"CAPPED": softmax.softcap is not None, "TILES": tiles, "PRECISION": selection.precision}
        constants |= selection.shape | selection.value_shape | tiling._asdict()
        for first in range(0, len(plan.chunks), selection.wave):
            chunks = min(selection.wave, len(plan.chunks) - first)
            if plan.longest > plan.rule.break_even * plan.rule.least:
                selection.choose(first, chunks)
            attend[(chunks * k.shape[1] * tiles,)](
                *(q, q.stride(), k, k.stride(), v, v.stride(), out, out.stride(), plan.chunks, selection.layout),
                *(selection.chosen, selection.kept_weights, *selection.means, softmax.sink_logits),
                *(selection.most_kept, selection.most_blocks, first, chunks),
                *(float(softmax.scale), float(softmax.softcap or 0)),
                **constants,
                maxnreg=255 if tiling.num_warps <= 8 else None,  # or the assembler may spill to use fewer
            )
