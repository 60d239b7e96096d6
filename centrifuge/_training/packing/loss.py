"""Cross-entropy on packed rows.

The head runs on the labelled rows alone. Copies with the same label are computed once, and each still counts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._runtime.transfers import Numbers
from centrifuge._training.ops.head import CrossEntropy
from centrifuge._training.ops.head_check import HeadVariant
from centrifuge._training.ops.rows import Rows, by_autograd
from centrifuge._training.packing.arguments import fingerprint
from centrifuge._training.packing.rows import ON_PADDING, Packing

OnGradient = Callable[[Tensor, Rows], None]  # is told outside which rows the input's gradient is zero


class Logits(NamedTuple):
    """`scale * z`, or `cap * tanh(scale * z)`, where z is `F.linear(x, weight, bias)`, or x with no weight.

    x is [batch, seq, ...], or the rows of a `packing`.
    """

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    packing: Packing | None = None


def _plainly(op: CrossEntropy, rows: Tensor, targets: Tensor, x: Tensor, weight: Any, bias: Any) -> Tensor:
    z = x.flatten(0, 1)[rows]
    z = z if weight is None else F.linear(z, weight.to(z.dtype), None if bias is None else bias.to(z.dtype))
    z = z.to(torch.promote_types(z.dtype, torch.float32)) * op.scale
    return F.cross_entropy(z if op.cap is None else op.cap * z.tanh(), targets, reduction="none")


class _Losses(torch.autograd.Function):
    """The losses of the `rows` of x, counted through its first two axes.

    A packed row before a fork repeats, with each target.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, rows: Tensor, targets: Tensor, *options: Any) -> Any:
        op = options[0]
        flat = x.flatten(0, 1)
        ctx.tiles = [] if options[3] and any(ctx.needs_input_grad) else None
        if weight is not None:
            loss, entropy, lse = op.of_head(flat.index_select(0, rows), weight, bias, targets, ctx.tiles)
        else:
            every = op.of_logits(flat, rows.new_zeros(len(flat)).index_copy_(0, rows, targets))
            loss, entropy, lse = (each[rows] for each in every)
        ctx.save_for_backward(x, weight, bias, rows, targets, lse)
        ctx.mark_non_differentiable(entropy)
        ctx.options = options
        return loss, entropy

    @staticmethod
    def backward(ctx: Any, dloss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, rows, targets, lse = ctx.saved_tensors
        op, repeats, on_gradient, _, backend = ctx.options
        needed = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # for a second derivative
            found = by_autograd(functools.partial(_plainly, op, rows, targets), (x, weight, bias), needed, dloss)
            return *found, *(None,) * 7
        if on_gradient:
            active = dloss.nonzero()[:, 0]
            rows, targets, lse, dloss = (each[active] for each in (rows, targets, lse, dloss))
        given = x.flatten(0, 1).index_select(0, rows)
        if weight is None:
            dx = op.into_gradient(given, targets, lse, dloss)
            dweight = None
            dbias = None
        else:
            dx, dweight, dbias = op.head_gradients(given, weight, bias, targets, lse, dloss, needed, ctx.tiles)
        if dx is not None:
            dx = dx.to(torch.promote_types(x.dtype, torch.float32)) if repeats else dx
            zeros = dx.new_zeros(x.shape[:2].numel(), x.shape[2])
            dx = (zeros.index_add_ if repeats else zeros.index_copy_)(0, rows, dx).to(x.dtype).view(x.shape)
            if on_gradient and weight is None:
                keep = rows.new_zeros(len(zeros), dtype=torch.bool).index_fill_(0, rows, True)
                on_gradient(dx, Rows(keep.view(x.shape[:2]), backend, len(rows)))
        return dx, dweight, dbias, *(None,) * 7


class Labels:
    """Which rows of a packing need a loss of their own. `targets` is [batch, seq]. Nothing waits before `count`."""

    def __init__(self, targets: Tensor, ignore: int, packing: Packing) -> None:
        if targets.dtype != torch.int64:
            raise TypeError(f"labels must be token ids, as int64; got {targets.dtype}")
        self._source = fingerprint(targets), ignore
        self.targets = targets = targets.to(packing.device)
        self.ignore = ignore
        self.packing = packing
        labelled = targets != ignore
        self.twins = (targets == packing.spread(targets)) & ~packing.computed if packing.copies else None
        self.wanted = labelled if self.twins is None else labelled & ~self.twins
        tokens = F.pad((targets * labelled).flatten(), (0, 1))  # which is never empty
        self.numbers = Numbers(self.wanted.sum(), (labelled & ~packing.present).sum(), *tokens.aminmax())

    def are_of(self, targets: Tensor, ignore: int, packing: Packing) -> bool:
        has_same_rows = packing is self.packing or not (packing.saves or self.packing.saves)
        has_same_targets = self._source == (fingerprint(targets), ignore)
        return has_same_rows and has_same_targets and packing.device == self.packing.device

    def count(self, classes: int) -> int:
        """Of the wanted rows. Raises for a label that can have no loss."""
        count, skipped, least, most = self.numbers.read()
        if least < 0 or most >= classes:
            outside = ((self.targets != self.ignore) & ((self.targets < 0) | (self.targets >= classes))).sum()
            raise IndexError(
                f"{int(outside)} labels are neither {self.ignore} nor in the vocabulary of {classes} tokens"
            )
        if skipped:
            raise RuntimeError(
                f"The loss has labels on {skipped} tokens of padding, which were not computed. {ON_PADDING}"
            )
        return count


def token_losses(
    logits: Logits,
    targets: Tensor,
    ignore: int,
    backend: str,
    on_gradient: OnGradient | None = None,
    keeps: bool = False,
    labels: Labels | None = None,
    group: SequenceGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss and entropy, as `targets` [batch, seq], and 0 where it has no label.

    With `on_gradient`, the backward waits for the device, to leave out the rows whose loss has no weight. With `keeps`,
    it does not compute a head's logits again. `labels` that were counted earlier spare this call its wait.
    Each rank of a `group` computes a slice of the labelled rows, and all get every loss.
    """
    x = logits.x
    packing = logits.packing.on(x.device) if logits.packing else Packing(tuple(targets.shape), x.device)
    if labels is None or not labels.are_of(targets, ignore, packing):
        labels = Labels(targets, ignore, packing)
    count = labels.count(classes=x.shape[-1] if logits.weight is None else len(logits.weight))
    variant = HeadVariant(x.dtype, capped=logits.cap is not None)
    op = CrossEntropy(backends.choose(backend, x.device, variant), logits.scale, logits.cap)
    places = torch.nonzero_static(labels.wanted.flatten(), size=count)[:, 0]

    def losses_at(places: Tensor, repeats: bool) -> Any:
        pairs = packing.source.flatten()[places], labels.targets.flatten()[places]
        return _Losses.apply(x, logits.weight, logits.bias, *pairs, op, repeats, on_gradient, keeps, backend)

    if group is None or not count:
        found = losses_at(places, repeats=packing.copies > 0)
    else:
        own = losses_at(places[group.own_index(count, x.device)], repeats=True)
        found = group.gather(torch.stack(own, 1), count).unbind(1)
    found = [each.new_zeros(targets.numel()).index_copy(0, places, each).view(targets.shape) for each in found]
    if labels.twins is not None:
        found = [torch.where(labels.twins, packing.spread(each), each) for each in found]
    loss, entropy = found
    return loss, entropy
