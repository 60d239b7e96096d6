"""The check of the fused head's kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from centrifuge._runtime.proofs.trial import Trial, relative_error, worst
from centrifuge._runtime.proofs.variant import Variant
from centrifuge._training.ops.head import CrossEntropy

_ROWS = 5
_COLUMNS = 2504, 2503  # more than one block. The first has whole vectors, which is a variant of its own


def _losses_and_gradient(op: CrossEntropy, z: Tensor, targets: Tensor, dloss: Tensor) -> tuple[Tensor, ...]:
    losses = op.of_logits(z, targets)
    dz = op.into_gradient(z, targets, losses.lse, dloss)
    return *losses, dz, dz.scatter(1, targets[:, None], 0)  # or the targets' entries would outweigh all others


@dataclass(frozen=True)
class HeadVariant(Variant):
    kernel = "cross-entropy"

    capped: bool = False

    def _error_at(self, columns: int, backend: str, trial: Trial) -> float:
        z = trial.randn(_ROWS, columns, dtype=self.dtype)
        targets = torch.cat((trial.tensor([0, columns - 1]), trial.randint(columns, _ROWS - 2)))
        dloss = 16 * trial.randn(_ROWS)  # which keeps the gradient above fp16's subnormal numbers
        options = 1.5, 4.0 if self.capped else None
        got = trial.run(_losses_and_gradient, CrossEntropy(backend, *options), z, targets, dloss)
        want = _losses_and_gradient(CrossEntropy("reference", *options), z.double(), targets, dloss)
        return worst(map(relative_error, got, want))

    def error(self, backend: str, trial: Trial) -> float:
        return worst(self._error_at(columns, backend, trial) for columns in _COLUMNS)
