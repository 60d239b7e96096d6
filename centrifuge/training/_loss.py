"""Cross-entropy with the stock value, whose gradient is that of the selected rows."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge.training._step import Step


def _rows_at_once(logits: Tensor) -> int:
    """fp32 copies stay in a CPU's cache; a GPU wants few launches."""
    return max(1, (2**20 if logits.device.type == "cpu" else 2**26) // logits.shape[-1])


class _SelectedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, step: Step, items: Tensor | int | None, ignore: int
    ) -> Tensor:
        size = _rows_at_once(logits)
        pieces = zip(logits.flatten(0, 1).split(size), targets.flatten().split(size), strict=True)
        losses = [F.cross_entropy(x.float(), y, ignore_index=ignore, reduction="none") for x, y in pieces]
        token_loss, labelled = torch.cat(losses).view_as(targets), targets != ignore
        if items is None:
            items = labelled.sum()
        items = items.to(logits.device) if isinstance(items, Tensor) else torch.full((), items, device=logits.device)
        items = items.masked_fill(items == 0, 1)
        step.select(token_loss, labelled, items)
        ctx.save_for_backward(logits, targets)
        ctx.centrifuge_step, ctx.selection = step, (step.keep, step.weight, step.probability)
        return token_loss.sum() / items

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("The filtered backward has no second derivative: drop create_graph, or unpatch.")
        (logits, targets), step = ctx.saved_tensors, ctx.centrifuge_step
        if not step.overridden:  # an earlier backward over this graph may have followed another loss
            step.keep, step.weight, step.probability = ctx.selection
        step.bind()
        weight = torch.where(step.weight != 0, step.weight * dloss, 0)
        rows = step.active_rows(weight[..., None], "the loss")
        dlogits = logits.new_zeros(logits.shape)
        for index in rows.index.split(_rows_at_once(logits)):
            part = logits.flatten(0, 1).index_select(0, index).softmax(-1, dtype=torch.float32)
            target = targets.flatten()[index, None]
            part.scatter_(1, target, part.gather(1, target) - 1).mul_(weight.flatten()[index, None])
            dlogits.flatten(0, 1).index_copy_(0, index, part.to(logits.dtype))
        step.vouch(dlogits, rows)
        return dlogits, None, None, None, None


def selected_loss(logits: Tensor, targets: Tensor, step: Step, items: Tensor | int | None, ignore: int) -> Tensor:
    """logits [batch, seq, vocab]; `targets` [batch, seq], already shifted; `items` divides the sum."""
    if step.token_loss is not None:
        raise NotImplementedError(
            "The model's loss function ran twice for one forward pass, and only one loss can select rows. "
            "Leave out labels, and compute a masked loss from the logits."
        )
    return _SelectedLoss.apply(logits.contiguous(), targets.to(logits.device), step, items, ignore)
