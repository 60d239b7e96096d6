"""A linear head with its cross-entropy, one slice of the vocabulary at a time.

Slicing the vocabulary and not the tokens writes each part of the weight's gradient once, so nothing
of the weight's size is accumulated, and no sum is rounded to 16 bits twice.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime.inputs import without_autocast
from centrifuge._training.ops import logits_cpu, logits_reference

_CPU_TILE, _GPU_TILE = 2**22, 2**27  # elements: within a CPU's cache; few launches on a GPU
_LEAST_COLUMNS = 1024  # below this, summing the input's gradient costs as much as the GEMMs


class Losses(NamedTuple):
    """fp32, one entry for each row."""

    loss: Tensor
    entropy: Tensor
    lse: Tensor


def _combine(tiles: list[Tensor]) -> Losses:
    lses, chosen, means = torch.stack(tiles, 1)
    lse = lses.logsumexp(0)
    return Losses(lse - chosen.sum(0), lse - ((lses - lse).exp() * means).sum(0), lse)


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy of the logits `scale * z`, or with a cap, `cap * tanh(scale * z)`. Every target must be a class."""

    backend: str
    scale: float = 1.0
    cap: float | None = None

    def _kernels(self) -> ModuleType:
        if self.backend == "triton":
            from centrifuge.kernels.training import _logits as kernels

            return kernels
        return logits_cpu if self.backend == "cpu" else logits_reference

    def _statistics(self, z: Tensor, targets: Tensor) -> Tensor:
        if not len(z):
            return z.new_empty(3, 0, dtype=torch.float32)
        return self._kernels().statistics(z.contiguous(), targets.contiguous(), self.scale, self.cap)

    def of_logits(self, z: Tensor, targets: Tensor) -> Losses:
        return _combine([self._statistics(z, targets)])

    def into_gradient(self, z: Tensor, targets: Tensor, lse: Tensor, dloss: Tensor) -> Tensor:
        """Overwrites the contiguous `z` with its gradient."""
        if len(z):
            rows = targets.contiguous(), lse.contiguous(), dloss.float().contiguous()
            self._kernels().gradient(z, *rows, self.scale, self.cap)
        return z

    def _tiles(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each slice of the vocabulary, with its weight and its output in the dtype of `x`."""
        width = (_CPU_TILE if x.is_cpu else _GPU_TILE) // max(len(x), 1)
        width = max(width // _LEAST_COLUMNS, 1) * _LEAST_COLUMNS
        # On a GPU, a vocabulary's odd end is a slice of its own, so that the others are aligned at every length.
        whole = len(weight) if x.is_cpu else len(weight) // 8 * 8
        for start, stop in itertools.pairwise(sorted({*range(0, whole, width), whole, len(weight)})):
            part = slice(start, stop)
            cast = weight[part].to(x.dtype)
            yield part, cast, F.linear(x, cast, None if bias is None else bias[part].to(x.dtype))

    def of_head(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, kept: list[Any] | None = None
    ) -> Losses:
        """The losses for z = F.linear(x, weight, bias), with x [rows, hidden].

        `kept` gets the tiles, for the gradients.
        """
        with without_autocast(x.device):
            tiles: Any = self._tiles(x, weight, bias)
            if kept is not None:
                kept += (tiles := list(tiles))
            return _combine([self._statistics(z, targets - part.start) for part, _, z in tiles])

    def head_gradients(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        lse: Tensor,
        dloss: Tensor,
        needed: Sequence[bool],
        kept: list[Any] | None = None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        dx = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) if needed[0] else None
        dweight = torch.empty_like(weight) if needed[1] else None
        dbias = torch.empty_like(bias) if needed[2] and bias is not None else None
        with without_autocast(x.device):
            for part, cast, z in (kept.pop() for _ in range(len(kept))) if kept else self._tiles(x, weight, bias):
                dz = self.into_gradient(z, targets - part.start, lse, dloss)
                if dx is not None:
                    dx += dz @ cast
                if dweight is not None and dweight.dtype == dz.dtype:
                    torch.mm(dz.T, x, out=dweight[part])
                elif dweight is not None:
                    dweight[part] = dz.T @ x
                if dbias is not None:
                    dbias[part] = dz.sum(0)
        return None if dx is None else dx.to(x.dtype), dweight, dbias
