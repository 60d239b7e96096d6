"""Losses with the stock value, whose gradient is that of the selected rows."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.sharding import is_sharded
from centrifuge._training.ops.head import CrossEntropy
from centrifuge._training.ops.packing import Packing, differs
from centrifuge._training.ops.rows import Rows, refuse_second_derivative
from centrifuge._training.selection.audit import row_peaks
from centrifuge._training.selection.layout import Layout
from centrifuge._training.selection.rules import Evidence
from centrifuge._training.selection.step import Step


class Logits(NamedTuple):
    """`scale * z`, or `cap * tanh(scale * z)`, where z is `F.linear(x, weight, bias)`, or x with no weight."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None


def _twins(logits: Logits, targets: Tensor, ignore: int, layout: Layout) -> tuple[Tensor, Packing] | None:
    """The labelled rows whose first copy has the same input to the head, and the same label."""
    if logits.weight is None or not layout.is_whole or (packing := layout.shared(targets.device)) is None:
        return None
    alike = (targets == packing.spread(targets)) & ~differs(logits.x, packing.first)
    return alike & (targets != ignore) & ~packing.rows.keep & packing.present, packing


def token_losses(
    logits: Logits, targets: Tensor, ignore: int, backend: str, twins: tuple[Tensor, Packing] | None = None
) -> tuple[Evidence, Tensor, CrossEntropy]:
    """Also each row's log-sum-exp, and the op for the backward. A head runs on the labelled rows that are no twins."""
    x, labelled = logits.x, targets != ignore
    classes = x.shape[-1] if logits.weight is None else len(logits.weight)
    if targets.dtype != torch.int64:
        raise TypeError(f"labels must be token ids, as int64; got {targets.dtype}")
    wanted = labelled & ~twins[0] if twins else labelled
    count, outside = torch.stack((wanted.sum(), (labelled & ((targets < 0) | (targets >= classes))).sum())).tolist()
    if outside:
        raise IndexError(f"{outside} labels are neither {ignore} nor in the vocabulary of {classes} tokens")
    op = CrossEntropy(backends.choose(backend, x.device, x.dtype, 0), logits.scale, logits.cap)
    if logits.weight is None:
        found = torch.stack(op.of_logits(x.flatten(0, 1), targets.flatten()), 1).view(*targets.shape, -1)
        found = found.masked_fill(~labelled[..., None], 0)
    else:
        rows = Rows(wanted, op.backend, count)
        losses = op.of_head(rows.gather(x), logits.weight, logits.bias, rows.gather(targets))
        found = rows.scatter(torch.stack(losses, 1))
        found = torch.where(twins[0][..., None], twins[1].spread(found), found) if twins else found
    loss, entropy, lse = found.permute(2, 0, 1).contiguous()
    return Evidence(loss, labelled, entropy), lse, op


class _SelectedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, targets: Tensor, items: Tensor | int | None, ignore: int, *parts: Any) -> Tensor:
        logits = Logits(*parts)
        ctx.twins = _twins(logits, targets, ignore, step.layout)
        evidence, lse, ctx.op = token_losses(logits, targets, ignore, step.settings.backend, ctx.twins)
        items = evidence.labelled.sum() if items is None else items
        items = items.to(lse.device) if isinstance(items, Tensor) else torch.full((), items, device=lse.device)
        items = items.masked_fill(items == 0, 1)
        step.choice.select(evidence, items)
        ctx.save_for_backward(logits.x, logits.weight, logits.bias, targets, lse)
        ctx.centrifuge_step, ctx.selection = step, (step.choice.keep, step.choice.weight, step.choice.probability)
        return evidence.token_loss.sum() / items

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (x, weight, bias, targets, lse), step = ctx.saved_tensors, ctx.centrifuge_step
        if not step.choice.overridden:  # an earlier backward over this graph may have followed another loss
            step.choice.keep, step.choice.weight, step.choice.probability = ctx.selection
        step.audit.bind()
        dlosses = torch.where(step.choice.weight != 0, step.choice.weight * dloss, 0)
        if ctx.twins and step.choice.merges:
            twins, packing = ctx.twins
            dlosses = dlosses.masked_fill(twins, 0) + packing.summed(dlosses * twins)
        rows = step.audit.active_rows(dlosses[..., None], "the loss")
        kept, *per_row = map(rows.gather, (x, targets, lse, dlosses))
        if weight is None:
            dx, dweight, dbias = ctx.op.into_gradient(kept, *per_row), None, None
        else:
            dx, dweight, dbias = ctx.op.head_gradients(kept, weight, bias, *per_row, ctx.needs_input_grad[4:7])
        if dx is not None:
            dx = rows.scatter(dx)
            step.audit.vouch(dx, rows)
        return None, None, None, None, dx, dweight, dbias, None, None


def selected_loss(logits: Logits, targets: Tensor, step: Step, items: Tensor | int | None, ignore: int) -> Tensor:
    """`targets` is [batch, seq], already shifted. `items` divides the sum; None is the number of labels."""
    if step.choice.token_loss is not None:
        raise NotImplementedError(
            "The model's loss function ran twice for one forward pass, and only one loss can select rows. "
            "Leave out labels, and compute a masked loss from the logits."
        )
    if is_sharded(logits.x):
        raise NotImplementedError("Centrifuge cannot select tokens from sharded logits; gather the head's output.")
    return _SelectedLoss.apply(step, targets.to(logits.x.device), items, ignore, *logits)


class _Thinned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, evidence: Evidence, *per_token: Tensor) -> tuple[Tensor, ...]:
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
    evidence = Evidence(token_loss, labelled, None if entropy is None else F.pad(entropy.detach().float(), padding))
    return list(_Thinned.apply(step, evidence, log_probs, *others))


def thin_at_logits(step: Step, logits: Tensor, targets: Tensor) -> None:
    """For a loss that someone else computes from the logits, a term for each row. Its gradient chooses the rows."""
    choice, layout = step.choice, step.layout
    if choice.share == 1 and choice.batch.keep is None and not callable(choice.rule):
        return
    if not logits.shape[:2] == targets.shape == layout.shape:
        raise NotImplementedError(
            f"To select tokens, Centrifuge needs logits and labels for all {list(layout.shape)} rows; got "
            f"{list(logits.shape)} and {list(targets.shape)}. Patch with drop=0."
        )
    evidence = token_losses(Logits(logits.detach()), targets.to(logits.device), -100, step.settings.backend)[0]
    choice.token_loss = evidence.token_loss

    def thin(gradient: Tensor) -> Tensor:
        if choice.overridden:
            return gradient
        evidence.labelled = row_peaks(gradient) != 0
        factor = choice.thin(evidence)[..., None]
        step.audit.bind()
        return (gradient * factor.to(gradient.dtype)).masked_fill_(factor == 0, 0)

    logits.register_hook(thin)
