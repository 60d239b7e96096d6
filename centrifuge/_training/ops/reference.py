"""What the filtered ops mean, in terms of ordinary autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _only(keep: Tensor, x: Tensor) -> Tensor:
    return torch.where(keep, x, x.detach())


def filtered_linear(x: Tensor, weight: Tensor, bias: Tensor | None, keep: Tensor) -> Tensor:
    return _only(keep[..., None], F.linear(x, weight, bias))


def filtered_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    documents: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    keep = keep[:, None, :, None]
    k, v = (_only(keep, x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    position = torch.arange(q.shape[2], device=q.device)
    distance = position[:, None] - position
    visible = distance >= 0
    if window is not None:
        visible = visible & (distance < window)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
    if documents is not None:
        visible = visible & (documents[:, None, :, None] == documents[:, None, None, :])
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(scores)[:, None, None].expand(*scores.shape[:3], 1)), -1)
    weights = scores.softmax(-1)[..., : q.shape[2]] * visible
    return _only(keep, weights @ v)


def shared_attention(q: Tensor, k: Tensor, v: Tensor, index: Tensor, **options: Any) -> Tensor:
    rows, keys, values = (x[index].transpose(1, 2) for x in (q, k, v))
    out = filtered_attention(
        rows, keys, values, torch.ones_like(index, dtype=torch.bool), key_mask=index >= 0, **options
    )
    first = (index.flatten() == torch.arange(len(q), device=q.device)[:, None]).byte().argmax(1)
    return out.transpose(1, 2).flatten(0, 1)[first]
