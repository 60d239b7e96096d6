"""The state of one forward pass. It travels with that pass's graph, on the nodes that need it."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge.ops import _backends
from centrifuge.ops._rows import Rows, backward_pass, check_mask
from centrifuge.ops._visibility import Visibility, document_starts
from centrifuge.training._select import Settings, choose, draw


def _row_peaks(gradient: Tensor) -> Tensor:
    """The largest magnitude in each row. `!= 0` counts NaN as gradient, and `> 0` does not."""
    gradient = gradient.flatten(2)
    return torch.maximum(gradient.amax(2), -gradient.amin(2))


class Step:
    """The kept rows come from `backward_filter`, else from the model's loss, else from the gradient."""

    def __init__(self, settings: Settings, virtual_tokens: int = 0) -> None:
        self.settings, self.virtual_tokens = settings, virtual_tokens
        self.shape: tuple[int, ...] = ()
        self.device = torch.device("cpu")
        self.visibility: Visibility | None = None
        self.keep: Tensor | None = None
        self.token_loss: Tensor | None = None
        self.weight: Tensor | None = None
        self.probability: Tensor | None = None
        self.overridden = False
        self._dense_weight: Tensor | None = None
        self._lottery: Tensor | None = None
        self._bound_in: int | None = None  # the backward pass for which `keep` is final
        self._rows: tuple[int, Rows] | None = None
        self._vouched: tuple[weakref.ref[Tensor], int, Rows] | None = None

    def _real(self, device: torch.device) -> Tensor:
        if self.visibility is None or self.visibility.key_mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=device)
        return self.visibility.key_mask.to(device)

    def _positions(self, device: torch.device) -> Tensor:
        return torch.arange(self.shape[1], device=device).expand(self.shape)

    def select(self, token_loss: Tensor, labelled: Tensor, items: Tensor | int) -> None:
        """Thins the labelled rows. `items` divides the summed loss."""
        keep, probability = choose(self.settings, token_loss, labelled, self._real(labelled.device))
        virtual = self._positions(keep.device) < self.virtual_tokens
        self.weight = torch.where(keep & labelled, 1 / (probability * items), 0)
        self.keep, self.probability = keep | virtual, probability.masked_fill(virtual, 1)
        self.token_loss, self._dense_weight = token_loss, torch.where(labelled, labelled / items, 0)

    def override(self, keep: Tensor) -> None:
        self.keep = check_mask("keep", keep, self.shape).to(self.device, copy=True)
        self.weight, self.probability, self.overridden = self._dense_weight, None, True

    def bind(self) -> None:
        """Says that this backward pass goes through the loss for which `keep` was selected."""
        self._bound_in = backward_pass()

    def _follow(self, active: Tensor) -> Tensor:
        """Keeps the rows with gradient and a share of each prompt. Returns how many rows that saves."""
        share, real, position = 1 - self.settings.drop, self._real(active.device), self._positions(active.device)
        first = self.visibility.first if self.visibility else None
        starts = position == (0 if first is None else first.to(active.device))
        document = document_starts(starts)
        first_active = torch.full_like(document, self.shape[1])
        first_active.scatter_reduce_(1, document, position.masked_fill(~active, self.shape[1]), "amin")
        prompt = real & (position < first_active.gather(1, document) % self.shape[1])  # none active: no prompt
        if self._lottery is None:
            self._lottery = real if share == 1 else draw(share * real)
        virtual = position < self.virtual_tokens
        self.keep = active | virtual | (real if share == 1 else prompt & self._lottery)
        self.weight, self.probability = None, torch.where(prompt & ~virtual, share, 1.0)
        has_next = F.pad((real & ~starts)[:, 1:], (0, 1))  # a document's last row never has a loss
        return (real & has_next & ~self.keep).sum()

    def _stray_rows(self, peaks: Tensor) -> Tensor:
        if self.keep is None or peaks.shape != self.shape or not (self.overridden or self._bound_in == backward_pass()):
            return peaks.new_zeros((), dtype=torch.int64)
        return ((peaks > 0) & ~self.keep.to(peaks.device)).sum()

    def _refuse_stray(self, count: int, where: str) -> None:
        if not count:
            return
        way_out = (
            "Mask the loss with the same `keep` (with labels, set the others to -100), or keep those rows."
            if self.overridden
            else "A second loss on the logits or hidden states does that. Mask it with "
            "centrifuge.last_step(model).keep, or name the rows with centrifuge.backward_filter(loss, keep)."
        )
        raise RuntimeError(f"Gradient reached {count} dropped rows at {where}, and would be lost. {way_out}")

    def _make_rows(self, keep: Tensor, count: int) -> Rows:
        return Rows(keep, _backends.choose(self.settings.backend, keep.device, torch.float32), count)

    def vouch(self, gradient: Tensor, rows: Rows) -> None:
        """Notes that `gradient` is zero outside `rows`, so the next node need not wait to look."""
        self._vouched = weakref.ref(gradient), gradient._version, rows

    def _vouched_rows(self, gradient: Tensor) -> Rows | None:
        if self._vouched and self._vouched[0]() is gradient and self._vouched[1] == gradient._version:
            return self._vouched[2]
        return None

    def active_rows(self, gradient: Tensor, where: str) -> Rows:
        """The rows with any gradient. Above the last attention, skipping the others is exact."""
        if rows := self._vouched_rows(gradient):
            return rows
        peaks = _row_peaks(gradient)
        count, stray = torch.stack(((peaks != 0).sum(), self._stray_rows(peaks))).tolist()
        self._refuse_stray(stray, where)
        return self._make_rows(peaks != 0, count)

    def kept_rows(self, gradient: Tensor, where: str) -> Rows:
        """The rows of this backward pass, which the first layer to run settles for all."""
        if self._rows is not None and self._rows[0] == backward_pass():
            if self._vouched_rows(gradient) is None:
                self._refuse_stray(int(self._stray_rows(_row_peaks(gradient))), where)
            return self._rows[1].on(gradient.device)
        peaks = _row_peaks(gradient)
        following = not self.overridden and self._bound_in != backward_pass()
        saving = self._follow(peaks != 0) if following else peaks.new_ones((), dtype=torch.int64)
        self.bind()
        assert self.keep is not None
        keep = self.keep.to(peaks.device)
        count, stray, saved = torch.stack((keep.sum(), self._stray_rows(peaks), saving)).tolist()
        self._refuse_stray(stray, where)
        if not saved and self.settings.drop and not self.settings.warned_of_no_drop:
            self.settings.warned_of_no_drop = True
            warnings.warn(
                "Centrifuge drops nothing: without labels it follows your loss, which has gradient on every token. "
                "Pass labels and use the model's loss, or mask yours.",
                stacklevel=1,
            )
        self._rows = backward_pass(), self._make_rows(keep, count)
        return self._rows[1]


class StepView:
    """What the latest training step kept. Row t is the position that predicts token t + 1."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def _copy(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else x.clone()

    @property
    def keep(self) -> Tensor | None:
        """[batch, seq] bool. Without labels or `backward_filter`, None until the backward has run."""
        return self._copy(self._step.keep)

    @property
    def token_loss(self) -> Tensor | None:
        """[batch, seq] cross-entropy, detached, 0 where there is no label. None without labels."""
        return self._copy(self._step.token_loss)

    @property
    def weight(self) -> Tensor | None:
        """[batch, seq]: the model's loss has the gradient of `(weight * token_loss).sum()`."""
        return self._copy(self._step.weight)


def walk(roots: list[Any], stop: Callable[[Any], bool]) -> Iterator[Any]:
    """Each autograd node behind `roots` once, going no further than those where `stop` holds."""
    pending = list(roots)
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            if not stop(node):
                pending.extend(parent for parent, _ in node.next_functions)


def steps_behind(x: Tensor) -> set[Step]:
    nodes = walk([x.grad_fn], lambda node: hasattr(node, "centrifuge_step"))
    return {node.centrifuge_step for node in nodes if hasattr(node, "centrifuge_step")}


def backward_filter(loss: Tensor, keep: Tensor) -> Tensor:
    """Makes exactly the rows in `keep` ([batch, seq] bool) carry gradient, and returns `loss`.

    Call it between a patched model's forward and `backward()`. It overrides `drop` and `select`
    for that forward. `loss` must have no gradient on any other row: the backward raises if it has.
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, such as output.loss; got {type(loss).__name__}")
    steps = steps_behind(loss)
    if not steps:
        raise ValueError(
            "This loss comes from no patched forward pass. Call centrifuge.patch(model) and model.train() "
            "first, and compute it with gradients enabled."
        )
    if len(steps) > 1:
        raise ValueError(
            f"This loss comes from {len(steps)} forward passes, and `keep` describes one. "
            "Call backward_filter on each pass's own loss or logits before you combine them."
        )
    steps.pop().override(keep)
    return loss
