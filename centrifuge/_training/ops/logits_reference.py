"""Cross-entropy on a tile of logits in plain PyTorch: the contract that every back end implements.

`z` is a contiguous [rows, columns] slice of the head's output, and the logits are `scale * z`, or
with a cap, `cap * tanh(scale * z)`. `targets` [rows] is int64, counted from the tile's first column;
a row's target may lie outside the tile. `lse` and `weight` are contiguous fp32 [rows].
"""

import torch
from torch import Tensor


def _logits(z: Tensor, scale: float, cap: float | None) -> Tensor:
    x = scale * z.to(torch.promote_types(z.dtype, torch.float32))
    return x if cap is None else cap * x.tanh()


def _is_target(z: Tensor, targets: Tensor) -> Tensor:
    return torch.arange(z.shape[1], device=z.device) == targets[:, None]


def statistics(z: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    """fp32 [3, rows]: the log-sum-exp, the target's logit or 0, and the mean logit under the tile's softmax."""
    x = _logits(z, scale, cap)
    p = x.softmax(1)
    found = x.logsumexp(1), torch.where(_is_target(z, targets), x, 0).sum(1), torch.where(p > 0, p * x, 0).sum(1)
    return torch.stack(found).float()


def gradient(z: Tensor, targets: Tensor, lse: Tensor, weight: Tensor, scale: float, cap: float | None) -> None:
    """Overwrites `z` with the gradient of the weighted losses, given each row's `lse` over all tiles."""
    x = _logits(z, scale, cap)
    slope = scale if cap is None else scale * (cap - x * x / cap)
    z.copy_(((x - lse[:, None]).exp() - _is_target(z, targets).to(x)) * weight[:, None] * slope)
