"""Rounding with error feedback, after GPTQ (Frantar et al. 2023).

Columns are rounded one at a time, the most used first. The columns still to come then move so as to cancel, on the
calibration inputs, as much of the error as they can. Scales and outliers are chosen beforehand, so the order
is free and the format stays as it is.
"""

import torch
from torch import Tensor

from centrifuge._bof4 import reference

_DAMPING = 0.05  # of the mean squared input; it keeps a small sample from being fitted too closely
_BATCH = 64  # columns whose errors reach the rest in one GEMM


class Feedback:
    def __init__(self, moments: Tensor, name: str) -> None:
        if not moments.isfinite().all():
            raise ValueError(f"the calibration text gives NaN or infinite inputs to {name}; load the model in fp32")
        self.order = moments.diagonal().argsort(descending=True, stable=True)
        backwards = self.order.flip(0)
        h = moments[backwards[:, None], backwards]
        h /= h.diagonal().mean().clamp(min=1e-30)
        h.diagonal().add_(_DAMPING)
        # H = R R^T with R upper triangular. The loss is the sum over columns j of (errors @ R[:, j])^2.
        factor = torch.linalg.cholesky(h).flip(0, 1)
        self.importance = torch.empty_like(factor[0]).index_put_((self.order,), factor.diagonal().square())
        self.shares = factor / factor.diagonal()

    def round(
        self, weight: Tensor, scales: Tensor, outliers: Tensor, levels: Tensor, block: int
    ) -> tuple[Tensor, Tensor]:
        """The codes, and the weights as they stood at their turn, which outliers keep."""
        original, exact = weight.T[self.order].float(), outliers.T[self.order]
        scale_of, bounds = reference.from_bits(scales).T.contiguous(), (levels[1:] + levels[:-1]) / 2
        inverse_of = reference.over(torch.ones_like(scale_of), scale_of)
        moved, errors = original.clone(), torch.empty_like(original)
        codes, blocks = torch.empty_like(original, dtype=torch.uint8), (self.order // block).tolist()
        for first in range(0, len(moved), _BATCH):
            last = min(first + _BATCH, len(moved))
            moved[first:last].addmm_(self.shares[:first, first:last].T, errors[:first])
            for j in range(first, last):
                w = moved[j].addmv_(errors[first:j].T, self.shares[first:j, j])
                codes[j] = code = torch.bucketize(w * inverse_of[blocks[j]], bounds)
                torch.sub(original[j], torch.where(exact[j], w, levels[code] * scale_of[blocks[j]]), out=errors[j])
        back = self.order.argsort()
        codes = codes.masked_fill_(exact, reference.ZERO)[back].T
        padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % block), value=reference.ZERO)
        return reference.pack(padded.unflatten(1, (-1, block))).contiguous(), moved[back].T
