"""Checks that no gradient lies on a dropped row, and gives each backward pass its rows."""

import math
import operator
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import sharding
from centrifuge._runtime.private import backward_pass, version_of
from centrifuge._training.ops.rows import Rows
from centrifuge._training.selection.choice import Choice
from centrifuge._training.selection.layout import Kept, read
from centrifuge._training.selection.size import too_small

FATES = "padding", "shared", "no_gradient", "dropped", "computed"


def row_peaks(gradient: Any) -> Tensor:
    """The largest magnitude in each row. `!= 0` counts NaN as gradient, and `> 0` does not."""
    gradient = gradient.flatten(2)
    peaks: Any = torch.maximum(gradient.amax(2), -gradient.amin(2))
    return peaks.full_tensor() if sharding.is_sharded(peaks) else peaks


@dataclass
class History:
    """What outlasts a model's steps."""

    kept: int = 0
    real: int = 0
    warnings: set[str] = field(default_factory=set)
    rows: tuple[int, ...] = (0,) * len(FATES)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.warnings:
            self.warnings.add(topic or message)
            warnings.warn(message, stacklevel=1)


class Audit:
    def __init__(self, choice: Choice, history: History) -> None:
        self.choice, self.layout, self.history = choice, choice.layout, history
        self.layers: list[tuple[int, str | None]] = []  # each one's weights for a token, and why it has no plan
        self._bound_in: int | None = None  # the backward pass for which `keep` is final
        self.counts: dict[str, int] | None = None
        self._settled_in: int | None = None
        self._kept: list[Kept] = []  # the first is in use; a second has the rows that no gradient has reached too
        self._reached: Tensor | None = None
        self._vouched: tuple[weakref.ref[Tensor], int, Rows] | None = None

    def bind(self) -> None:
        """Says that this backward pass goes through the loss for which `keep` was selected."""
        self._bound_in = backward_pass()

    @property
    def _is_final(self) -> bool:
        return self.choice.is_given or self._bound_in == backward_pass()

    def vouch(self, gradient: Tensor, rows: Rows) -> None:
        """Notes that `gradient` is zero outside `rows`, so the next node need not wait to look."""
        self._vouched = weakref.ref(gradient), version_of(gradient), rows

    def _vouched_rows(self, gradient: Tensor) -> Rows | None:
        if self._vouched and self._vouched[0]() is gradient and self._vouched[1] == version_of(gradient):
            return self._vouched[2]
        return None

    def _stray_rows(self, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """The rows with gradient that are dropped, and those that were skipped."""
        dropped = skipped = peaks.new_zeros((), dtype=torch.int64)
        if peaks.shape == self.layout.shape:
            if self.choice.keep is not None and self._is_final:
                dropped = ((peaks > 0) & ~self.choice.keep.to(peaks.device)).sum()
            if (packing := self.layout.packing) and packing.skipped:
                skipped = ((peaks > 0) & ~packing.on(peaks.device).present).sum()
        return dropped, skipped

    def _refuse_stray(self, count: int, skipped: int, where: str) -> None:
        if skipped:
            raise RuntimeError(
                f"Gradient reached {skipped} rows of padding at {where}, which were not computed. Mask the loss with "
                "attention_mask, or patch with compact=False."
            )
        if not count:
            return
        way_out = (
            "Mask the loss with the same `keep` (with labels, set the others to -100), or keep those rows."
            if self.choice.is_given
            else "A second loss on the logits or hidden states does that. Mask it with "
            "centrifuge.last_step(model).keep, or name the rows with centrifuge.backward_filter(loss, keep)."
        )
        raise RuntimeError(f"Gradient reached {count} dropped rows at {where}, and would be lost. {way_out}")

    def has_saved(self) -> bool:
        """Whether this backward pass has the rows whose activations were saved."""
        if self._kept[0] is self.choice.ahead:
            return True
        self.history.warn_once(
            "Centrifuge is computing activations again, as it saved them for other rows than those with gradient. "
            "Pass keep= to the model, or leave out labels when you compute your own loss."
        )
        return False

    def active_rows(self, gradient: Tensor, where: str) -> Rows:
        """The rows with any gradient. Above the last attention, skipping the others is exact."""
        if rows := self._vouched_rows(gradient):
            return rows
        peaks = row_peaks(gradient)
        count, stray, skipped = torch.stack(((peaks != 0).sum(), *self._stray_rows(peaks))).tolist()
        self._refuse_stray(stray, skipped, where)
        return self.layout.rows(peaks != 0, count)

    def is_vouched(self, gradient: Tensor, rows: Rows) -> bool:
        return self._vouched_rows(gradient) is rows

    def kept_rows(self, gradient: Tensor, where: str, packed: bool, everywhere: bool) -> Rows:
        """The rows of this backward pass, which the first layer to run settles for all.

        Those that no gradient has reached are left out, until one does or a layer gets gradient `everywhere`.
        """
        if self._settled_in != backward_pass():
            self._settle(row_peaks(gradient), where, everywhere)
        elif self._vouched_rows(gradient) is None:
            peaks = row_peaks(gradient)
            beyond = peaks != 0 if self._reached is None else (peaks != 0) & ~self._reached.to(peaks.device)
            stray, skipped, further = torch.stack((*self._stray_rows(peaks), beyond.sum())).tolist()
            self._refuse_stray(stray, skipped, where)
            everywhere |= further > 0
        if everywhere:
            del self._kept[:-1]
        return self._kept[0].rows(gradient.device, packed)

    def settled_rows(self, device: torch.device, packed: bool, where: str) -> Rows:
        """For a part of a layer, which discards the gradient on all other rows."""
        if self._settled_in != backward_pass():
            raise NotImplementedError(
                f"Gradient reached {where} from a tensor inside its layer, before any rows were chosen. "
                "Take the loss from the layer's output, or call centrifuge.unpatch(model)."
            )
        return self._kept[0].rows(device, packed)

    def _settle(self, peaks: Tensor, where: str, everywhere: bool) -> None:
        choice, layout, device = self.choice, self.layout, peaks.device
        saving = peaks.new_ones((), dtype=torch.int64) if self._is_final else choice.follow(peaks != 0)
        self.bind()
        assert choice.keep is not None
        keep, ahead = choice.keep.to(device), choice.ahead
        kept, self._reached = [Kept(layout, keep)], None
        if layout.compact and not everywhere and ahead is None:
            self._reached = layout.reached(peaks != 0)
            kept.insert(0, Kept(layout, keep & self._reached, self._reached))
        live, packing = keep | layout.real(device), layout.packing and layout.packing.on(device)
        live = live if self._reached is None else live & self._reached
        idle = (packing.rows.keep & ~packing.any(live) if packing else ~live).sum()
        moved = (kept[-1].masks[0] != ahead.masks[0].to(device) if ahead else keep).sum()
        counts = keep.sum(), (keep | layout.real(device)).sum(), *self._stray_rows(peaks), saving, moved, idle
        count, real, stray, skipped, saved, has_moved, unreached = read(kept, *counts)
        self._refuse_stray(stray, skipped, where)
        self._kept, self._settled_in = [ahead] if ahead and not has_moved else kept, backward_pass()
        if not saved and choice.share < 1:
            self.history.warn_once(
                "Centrifuge drops nothing: without labels it follows your loss, which has gradient on every token. "
                "Pass labels and use the model's loss, or mask yours."
            )
        elif (choice.share < 1 or choice.is_given) and (message := too_small(device, keep.numel(), count, self.layers)):
            self.history.warn_once(message, "size")
        self._count(count, real, unreached, kept[0].counts[len(kept[0].masks) - 1])

    def _count(self, kept: int, real: int, unreached: int, computed: int) -> None:
        packing, history = self.layout.packing, self.history
        before = (packing.skipped, packing.copies, unreached) if packing else (0, 0, unreached)
        fates = *before, math.prod(self.layout.shape) - sum(before) - computed, computed
        self.counts = dict(zip(FATES, fates, strict=True))
        history.kept, history.real = history.kept + kept, history.real + real
        history.rows = tuple(map(operator.add, history.rows, fates))
