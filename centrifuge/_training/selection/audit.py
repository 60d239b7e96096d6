"""Checks that no gradient lies on a dropped row, and gives each backward pass its rows."""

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
from centrifuge._training.selection.size import too_small


def _row_peaks(gradient: Any) -> Tensor:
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

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.warnings:
            self.warnings.add(topic or message)
            warnings.warn(message, stacklevel=1)


class Audit:
    def __init__(self, choice: Choice, history: History) -> None:
        self.choice, self.layout, self.history = choice, choice.layout, history
        self.layers: list[tuple[int, str | None]] = []  # each one's weights for a token, and why it has no plan
        self._bound_in: int | None = None  # the backward pass for which `keep` is final
        self._rows: tuple[int, Rows] | None = None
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

    def _stray_rows(self, peaks: Tensor) -> Tensor:
        if self.choice.keep is None or peaks.shape != self.layout.shape or not self._is_final:
            return peaks.new_zeros((), dtype=torch.int64)
        return ((peaks > 0) & ~self.choice.keep.to(peaks.device)).sum()

    def _refuse_stray(self, count: int, where: str) -> None:
        if not count:
            return
        way_out = (
            "Mask the loss with the same `keep` (with labels, set the others to -100), or keep those rows."
            if self.choice.is_given
            else "A second loss on the logits or hidden states does that. Mask it with "
            "centrifuge.last_step(model).keep, or name the rows with centrifuge.backward_filter(loss, keep)."
        )
        raise RuntimeError(f"Gradient reached {count} dropped rows at {where}, and would be lost. {way_out}")

    def saved_for(self, rows: Rows) -> bool:
        """Whether these are the rows whose activations were saved."""
        if self.choice.ahead is not None and self.choice.ahead.on(rows.keep.device) is rows:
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
        peaks = _row_peaks(gradient)
        count, stray = torch.stack(((peaks != 0).sum(), self._stray_rows(peaks))).tolist()
        self._refuse_stray(stray, where)
        return self.layout.rows(peaks != 0, count)

    def kept_rows(self, gradient: Tensor, where: str) -> Rows:
        """The rows of this backward pass, which the first layer to run settles for all."""
        if self._rows is not None and self._rows[0] == backward_pass():
            if self._vouched_rows(gradient) is None:
                self._refuse_stray(int(self._stray_rows(_row_peaks(gradient))), where)
            return self._rows[1].on(gradient.device)
        peaks = _row_peaks(gradient)
        saving = peaks.new_ones((), dtype=torch.int64) if self._is_final else self.choice.follow(peaks != 0)
        self.bind()
        assert self.choice.keep is not None
        keep = self.choice.keep.to(peaks.device)
        ahead = self.choice.ahead and self.choice.ahead.on(peaks.device)
        moving = keep != ahead.keep if ahead else keep
        counts = keep.sum(), (keep | self.layout.real(keep.device)).sum(), self._stray_rows(peaks), saving, moving.sum()
        count, real, stray, saved, moved = torch.stack(counts).tolist()
        self._refuse_stray(stray, where)
        if not saved and self.choice.share < 1:
            self.history.warn_once(
                "Centrifuge drops nothing: without labels it follows your loss, which has gradient on every token. "
                "Pass labels and use the model's loss, or mask yours."
            )
        elif (self.choice.share < 1 or self.choice.is_given) and (
            message := too_small(keep.device, keep.numel(), count, self.layers)
        ):
            self.history.warn_once(message, "size")
        self.history.kept += count
        self.history.real += real
        self._rows = backward_pass(), ahead if ahead and not moved else self.layout.rows(keep, count)
        return self._rows[1]
