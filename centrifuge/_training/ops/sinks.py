"""Attention sinks: a logit for each head, which only swells the softmax's sum. Any kernel's results can take them."""

import torch
from torch import Tensor


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    if sinks is None:
        return out, lse
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype), torch.logaddexp(lse, sinks)


def sink_gradient(sinks: Tensor, out: Tensor, lse: Tensor, dout: Tensor) -> Tensor:
    return -((sinks - lse).exp() * (dout.to(lse.dtype) * out).sum(-1)).sum(0)
