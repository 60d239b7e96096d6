"""Losses with the stock value, whose gradient is that of the selected rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._training.filtering.audit import row_peaks
from centrifuge._training.filtering.rules import RuleInputs
from centrifuge._training.filtering.step import Step
from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.packing.loss import Logits, token_losses

_ROOM = 4  # logits for each layer and hidden unit. A layer saves over twenty numbers for each


class _SelectedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, token_loss: Tensor, items: Tensor) -> Tensor:
        ctx.centrifuge_step, ctx.selection = step, (step.choice.keep, step.choice.weight, step.choice.probability)
        return token_loss.sum() / items

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        choice = ctx.centrifuge_step.choice
        if not choice.overridden:  # an earlier backward over this graph may have followed another loss
            choice.keep, choice.weight, choice.probability = ctx.selection
        ctx.centrifuge_step.audit.bind()
        gradient = torch.where(choice.weight != 0, choice.weight * dloss, 0)
        if choice.overridden:
            ctx.centrifuge_step.audit.active_rows(gradient[..., None], "the loss")  # raises for a dropped one
        return None, gradient, None


def mean_loss(logits: Logits, targets: Tensor, step: Step, items: Tensor | int | None, ignore: int) -> Tensor:
    """`targets` is [batch, seq], already shifted. `items` divides the sum; None is the number of labels."""
    if step.filters and step.choice.token_loss is not None:
        raise NotImplementedError(
            "The model's loss function ran twice for one forward pass, and only one loss can select rows. "
            "Leave out labels, and compute a masked loss from the logits."
        )
    on_gradient = step.audit.mark_zero_outside if step.filters else None
    keeps = logits.weight is not None and len(logits.weight) <= _ROOM * step.saving_layers * logits.weight.shape[1]
    loss, entropy = token_losses(logits, targets, ignore, step.settings.backend, on_gradient, keeps)
    labelled = (targets != ignore).to(loss.device)
    items = labelled.sum() if items is None else items
    items = items.to(loss.device) if isinstance(items, Tensor) else torch.full((), items, device=loss.device)
    items = items.masked_fill(items == 0, 1)
    if not step.filters:
        step.choice.token_loss, step.choice.weight = loss.detach(), labelled / items
        return loss.sum() / items
    step.choice.select(RuleInputs(loss.detach(), labelled, entropy), items)
    return _SelectedMean.apply(step, loss, items)


class _Thinned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, evidence: RuleInputs, *per_token: Tensor) -> tuple[Tensor, ...]:
        ctx.centrifuge_step, ctx.evidence = step, evidence
        return tuple(x.clone() for x in per_token)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        step, evidence = ctx.centrifuge_step, ctx.evidence
        length = gradients[0].shape[1]
        padding = 0, step.layout.shape[1] - length
        factor = evidence.labelled.float()
        if not step.choice.overridden:
            sizes = torch.cat([g.reshape(len(g), length, -1) for g in gradients], 2).abs().sum(2)
            evidence.emphasis = F.pad(sizes.float(), padding) * evidence.labelled
            factor = step.choice.thin(evidence)
        step.audit.bind()
        factors = [factor[:, :length].view(*g.shape[:2], *[1] * (g.dim() - 2)) for g in gradients]
        thinned = [torch.where(f != 0, g * f, 0).to(g.dtype) for g, f in zip(gradients, factors, strict=True)]
        step.choice.weight = F.pad(-thinned[0].float(), padding)
        return None, None, *thinned


def thinned(step: Step, labelled: Tensor, entropy: Tensor | None, log_probs: Tensor, *others: Tensor) -> list[Tensor]:
    """Copies of per-token outputs from which the caller builds its loss. Their gradient chooses the rows.

    Each is [batch, seq or seq - 1, ...].
    """
    padding = 0, step.layout.shape[1] - log_probs.shape[1]
    token_loss, labelled = F.pad(-log_probs.detach().float(), padding), F.pad(labelled, padding)
    step.choice.token_loss = token_loss = token_loss.masked_fill(~labelled, 0)
    if not step.filters:
        log_probs.register_hook(
            lambda gradient: setattr(step.choice, "weight", F.pad(-gradient.detach().float(), padding))
        )
        return [log_probs, *others]
    evidence = RuleInputs(token_loss, labelled, None if entropy is None else F.pad(entropy.detach().float(), padding))
    return list(_Thinned.apply(step, evidence, log_probs, *others))


def thin_at_logits(step: Step, logits: Tensor, targets: Tensor) -> None:
    """Thins the gradient for a loss that someone else computes from the logits, a term for each row.

    Its gradient chooses the rows.
    """
    choice, layout = step.choice, step.layout
    if not step.filters:
        return
    if not logits.shape[:2] == targets.shape == layout.shape:
        raise NotImplementedError(
            f"To select tokens, Centrifuge needs logits and labels for all {list(layout.shape)} rows; got "
            f"{list(logits.shape)} and {list(targets.shape)}. Patch with drop=0."
        )
    loss, entropy = token_losses(Logits(logits.detach()), targets, -100, step.settings.backend)
    evidence = RuleInputs(loss, (targets != -100).to(loss.device), entropy)
    choice.token_loss = evidence.token_loss

    def thin(gradient: Tensor) -> Tensor:
        if choice.overridden:
            return gradient
        evidence.labelled = row_peaks(gradient) != 0
        factor = choice.thin(evidence)[..., None]
        step.audit.bind()
        return (gradient * factor.to(gradient.dtype)).masked_fill_(factor == 0, 0)

    logits.register_hook(thin)
