"""Counts each sequence's positions from its first real token, for a model that depends on distances alone."""

from dataclasses import replace

import torch
from torch import Tensor

from centrifuge._training.packing.inputs import first_not_by_token
from centrifuge._training.packing.request import Request


def from_first_token(request: Request, longest: int) -> Request:
    """The request as it is, unless it has a mask of padding, no positions, and at most the `longest` length."""
    mask = request.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.shape != request.shape or mask.shape[1] > longest:
        return request
    has_positions = request.kwargs.get("position_ids") is not None or len(request.args) > 1
    if has_positions or first_not_by_token(request, mask.shape[1]) is not None:
        return request
    first = (mask != 0).byte().argmax(1, keepdim=True)
    positions = (torch.arange(mask.shape[1], device=mask.device) - first).clamp(min=0)
    return replace(request, kwargs=request.kwargs | {"position_ids": positions})
