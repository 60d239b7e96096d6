"""The nodes between a loss and the model. Each passes on the gradient of the chosen rows alone, with their weights.

A node holds its `step`, so that `graph.steps_behind` finds it there.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._training.filtering.audit import Audit, row_peaks
from centrifuge._training.filtering.rules import RuleInputs
from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.step import Step


class SelectedMean(torch.autograd.Function):
    """The model's own loss, for which the rows have been chosen."""

    @staticmethod
    def forward(ctx: Any, step: Step, audit: Audit, token_loss: Tensor, divisor: Tensor) -> Tensor:
        ctx.centrifuge_step = step
        ctx.audit = audit
        ctx.selection = audit.choice.keep, audit.choice.weight, audit.choice.probability
        return token_loss.sum() / divisor

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        choice = ctx.audit.choice
        if not choice.overridden:  # an earlier backward over this graph may have followed another loss
            choice.keep, choice.weight, choice.probability = ctx.selection
        ctx.audit.bind()
        gradient = torch.where(choice.weight != 0, choice.weight * dloss, 0)
        if choice.overridden:
            ctx.audit.active_rows(gradient[..., None], "the loss")  # raises for a dropped one
        return None, None, gradient, None


class Thinned(torch.autograd.Function):
    """What a trainer builds its loss from, each [batch, seq or seq - 1, ...]. The backward chooses the rows."""

    @staticmethod
    def forward(ctx: Any, step: Step, audit: Audit, evidence: RuleInputs, *per_token: Tensor) -> tuple[Tensor, ...]:
        ctx.centrifuge_step = step
        ctx.audit = audit
        ctx.evidence = evidence
        return tuple(x.clone() for x in per_token)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        choice = ctx.audit.choice
        evidence = ctx.evidence
        length = gradients[0].shape[1]
        padding = 0, choice.layout.shape[1] - length
        factor = evidence.labelled.float()
        if not choice.overridden:
            sizes = torch.cat([g.reshape(len(g), length, -1) for g in gradients], 2).abs().sum(2)
            evidence.emphasis = F.pad(sizes.float(), padding) * evidence.labelled
            factor = choice.thin(evidence)
        ctx.audit.bind()
        factors = [factor[:, :length].view(*g.shape[:2], *[1] * (g.dim() - 2)) for g in gradients]
        thinned = [torch.where(f != 0, g * f, 0).to(g.dtype) for g, f in zip(gradients, factors, strict=True)]
        choice.weight = F.pad(-thinned[0].float(), padding)
        return None, None, None, *thinned


def thin_gradient_of_logits(audit: Audit, evidence: RuleInputs, gradient: Tensor) -> Tensor:
    """A hook on the logits, which chooses the rows."""
    if audit.choice.overridden:
        return gradient
    evidence.labelled = row_peaks(gradient) != 0
    factor = audit.choice.thin(evidence)[..., None]
    audit.bind()
    return (gradient * factor.to(gradient.dtype)).masked_fill_(factor == 0, 0)
