"""The kernels for attention under `Spans`, by name, and the checks that each must pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime.proofs.trial import Trial, relative_error, worst
from centrifuge._runtime.proofs.variant import Variant
from centrifuge._training.ops import libraries, spans_cpu, spans_merged, spans_reference
from centrifuge._training.ops.sinks import with_sinks
from centrifuge._training.ops.visibility import Spans

MERGED, FLEX, FLASH_4 = "PyTorch flash", "FlexAttention", "FlashAttention-4"
TREE, DOCUMENTS = "a tree", "documents"  # the cases that are timed

Kernels = Any  # has the `forward` and the `backward` of `spans_reference`
Forest = list[tuple[int, ...]]  # the lengths of each prompt, and of its answers

# More than two tiles of rows, so that some are seen whole, some in part and some not at all.
_CHECKED_TREE: Forest = [(140, 70, 59), (32,)]
_CHECKED_DOCUMENTS: Forest = [(200,), (1,), (100,)]
_WINDOW = 230
_SOFTCAP = 2.0
_TIMED: dict[str, Forest] = {
    TREE: [(2048, *range(400, 656, 32))],
    DOCUMENTS: [(length,) for length in range(1100, 2100, 250)],
}


def flex() -> Any:
    """Importing FlexAttention takes a second, which a CPU is spared."""
    from centrifuge._training.ops import spans_flex

    return spans_flex


def kernels_of(backend: str, has_sinks: bool = False) -> Kernels:
    if backend == "triton":
        from centrifuge.kernels.training import _attention

        return _attention
    if backend in (FLEX, FLASH_4):
        return flex().Flex("TRITON" if backend == FLEX else "FLASH", has_sinks)
    return {"cpu": spans_cpu, MERGED: spans_merged, "reference": spans_reference}[backend]


def spans_of(forest: Forest, trial: Trial) -> Spans:
    first = list[int]()
    ends = list[int]()
    for prompt, *answers in forest:
        start = len(ends)
        ends += [start + prompt + sum(answers)] * prompt
        for length in answers:
            ends += [len(ends) + length] * length
        first += [start] * (len(ends) - start)
    stop = list(range(1, len(ends) + 1))
    return Spans(trial.tensor([first, stop], torch.int32), trial.tensor(ends, torch.int32))


def _with_window_and_hole(spans: Spans) -> Spans:
    """The first row sees nothing."""
    first, stop = spans.bounds
    return Spans(torch.stack((first.maximum(stop - _WINDOW), stop)), spans.ends.where(stop > 1, 0))


@dataclass(frozen=True)
class _OfHeads(Variant):
    heads: int
    kv_heads: int
    dim: int

    @property
    def head_size(self) -> int:
        return self.dim

    def _inputs(self, trial: Trial, queries: int, keys: int) -> list[Tensor]:
        """dout, q, k and v."""
        shapes = [(queries, self.heads)] * 2 + [(keys, self.kv_heads)] * 2
        return [trial.randn(*shape, self.dim, dtype=self.dtype) for shape in shapes]


@dataclass(frozen=True)
class AttentionVariant(_OfHeads):
    kernel = "attention"

    capped: bool = False
    sinks: bool = False

    def build(self, backend: str, device: torch.device) -> str:
        return flex().flash_version() if backend == FLASH_4 else ""

    def _both_passes(
        self, backend: str, spans: Spans, kept: Tensor | None, sinks: Tensor | None, dout: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        kernels = kernels_of(backend, self.sinks)
        options = spans, self.dim**-0.5, _SOFTCAP if self.capped else None
        out, lse = kernels.forward(*inputs, *options)
        out, lse = with_sinks(out, lse, sinks)
        only = () if kept is None else (kept,)
        return out, lse, *kernels.backward(dout, *inputs, out, lse, *options, *only)

    def _error_on(self, backend: str, spans: Spans, kept: Tensor | None, trial: Trial) -> float:
        inputs = self._inputs(trial, spans.bounds.shape[1], len(spans.ends))
        sinks = 3 + trial.randn(self.heads) if self.sinks else None
        got = trial.run(self._both_passes, backend, spans, kept, sinks, *inputs)
        want = self._both_passes("reference", spans, kept, sinks, *(x.double() for x in inputs))
        return worst(map(relative_error, got, want))

    def error(self, backend: str, trial: Trial) -> float:
        """A whole tree, and then the other kind of call that this back end gets."""
        forest = _CHECKED_TREE
        if backend in (FLEX, FLASH_4):  # whose tiles are up to twice as long
            forest = [tuple(2 * length for length in each) for each in forest]
        tree = spans_of(forest, trial)
        kept = None
        if backend == MERGED:
            other = spans_of(_CHECKED_DOCUMENTS, trial)
        else:
            row = torch.arange(len(tree.ends), device=trial.device)
            queries = row[row % 3 != 1]
            other = _with_window_and_hole(tree).of_queries(queries)
            kept = queries if backend in ("cpu", "triton") else None
        return worst((self._error_on(backend, tree, None, trial), self._error_on(backend, other, kept, trial)))

    def workload(self, backend: str, case: str, trial: Trial) -> Callable[[], object]:
        spans = spans_of(_TIMED[case], trial)
        _, q, k, v = self._inputs(trial, len(spans.ends), len(spans.ends))
        sinks = trial.randn(self.heads) if self.sinks else None
        return functools.partial(self._both_passes, backend, spans, None, sinks, q, q, k, v)


@dataclass(frozen=True)
class CausalForwardVariant(_OfHeads):
    """Its back ends are those of `libraries.provider`. Their log-sum-exp feeds our backward."""

    kernel = "causal attention"

    def build(self, backend: str, device: torch.device) -> str:
        return libraries.version(backend)

    def error(self, backend: str, trial: Trial) -> float:
        batch, seq = 2, 150
        scale = self.dim**-0.5
        _, *inputs = self._inputs(trial, batch * seq, batch * seq)
        as_sdpa = [x.unflatten(0, (batch, seq)).transpose(1, 2) for x in inputs]
        got = trial.run(libraries.forward, backend, *as_sdpa, scale)
        q, k, v = (x.double() for x in inputs)
        want = spans_reference.forward(q, k, v, spans_of([(seq,)] * batch, trial), scale, None)
        return worst(relative_error(ours.flatten(0, 1), theirs) for ours, theirs in zip(got, want, strict=True))
