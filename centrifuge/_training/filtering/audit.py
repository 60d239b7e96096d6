"""Checks that no gradient lies on a dropped row, and gives each backward pass its rows."""

import math
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import sharding
from centrifuge._runtime.private import backward_pass
from centrifuge._training.filtering.choice import Choice
from centrifuge._training.filtering.kept import Kept, read
from centrifuge._training.filtering.size import TOO_SMALL, too_small
from centrifuge._training.history import History
from centrifuge._training.ops.rows import Rows
from centrifuge._training.packing.arguments import fingerprint
from centrifuge._training.packing.rows import Packing


def row_peaks(gradient: Any) -> Tensor:
    """The largest magnitude in each row. `!= 0` counts NaN as gradient, and `> 0` does not."""
    gradient = gradient.flatten(2)
    peaks: Any = torch.maximum(gradient.amax(2), -gradient.amin(2))
    return peaks.full_tensor() if sharding.is_sharded(peaks) else peaks


class Audit:
    def __init__(self, choice: Choice, history: History) -> None:
        self.choice = choice
        self.layout = choice.layout
        self.history = history
        self.weights: list[int] = []  # of each replayed call, those that a token is multiplied by
        self._bound_in: int | None = None  # the backward pass for which `keep` is final
        self.counts: dict[str, int] | None = None
        self._settled_in: int | None = None
        self._kept: list[Kept] = []  # the first is in use; a second has the rows that no gradient has reached too
        self._reached: Tensor | None = None
        self._marked: tuple[Any, Rows | None] = None, None

    def bind(self) -> None:
        """Says that this backward pass goes through the loss for which `keep` was selected."""
        self._bound_in = backward_pass()

    @property
    def _is_final(self) -> bool:
        return self.choice.is_given or self._bound_in == backward_pass()

    def mark_zero_outside(self, gradient: Tensor, rows: Rows | None = None) -> None:
        """Notes that the gradient is zero outside `rows`, or the kept ones.

        The next node then need not wait for the device to look.
        """
        self._marked = _contents(gradient), rows

    def _stray_rows(self, peaks: Tensor) -> Tensor:
        """The rows with gradient that are dropped."""
        if self.choice.keep is None or not self._is_final or peaks.shape != self.layout.shape:
            return peaks.new_zeros((), dtype=torch.int64)
        return ((peaks > 0) & ~self.choice.keep.to(peaks.device)).sum()

    def _refuse_stray(self, count: int, where: str) -> None:
        if not count:
            return
        way_out = (
            "Mask the loss with the same `keep` (with labels, set the others to -100), or keep those tokens."
            if self.choice.is_given
            else (
                "A second loss on the logits or hidden states does that. Mask it with "
                "centrifuge.last_step(model).keep, or name the tokens with centrifuge.backward_filter(loss, keep)."
            )
        )
        raise RuntimeError(f"Gradient reached {count} dropped tokens at {where}, and would be lost. {way_out}")

    def has_saved(self) -> bool:
        """Whether this backward pass has the rows whose activations were saved."""
        if self._kept[0] is self.choice.ahead:
            return True
        self.history.warn_once(
            "Centrifuge is computing activations again, because it saved them for other tokens than those that got "
            "gradient. Pass keep= to the model, or leave out labels when you compute your own loss."
        )
        return False

    def active_rows(self, gradient: Tensor, where: str) -> Rows:
        """The rows with any gradient. Above the last attention, skipping the others is exact."""
        mark, rows = self._marked
        if rows and mark == _contents(gradient) and rows.keep.shape == gradient.shape[:2]:
            return rows
        peaks = row_peaks(gradient)
        packing = self.layout.packing
        stray = self._stray_rows(packing.expand(peaks) if peaks.shape == (1, packing.count) else peaks)
        count, strays = torch.stack(((peaks != 0).sum(), stray)).tolist()
        self._refuse_stray(strays, where)
        return self.layout.rows(peaks != 0, count)

    def check(self, gradient: Tensor, where: str, packing: Packing | None, everywhere: bool) -> None:
        """The first layer to run settles the rows of this backward pass for all. With no `packing`, it has the batch's.

        Those that no gradient has reached are left out, until one does or a layer gets gradient `everywhere`.
        """
        if self._settled_in != backward_pass() or self._marked != (_contents(gradient), None):
            peaks = packing.expand(row_peaks(gradient)) if packing else row_peaks(gradient)
            if self._settled_in != backward_pass():
                self._settle(peaks, where, everywhere)
            else:
                beyond = peaks != 0 if self._reached is None else (peaks != 0) & ~self._reached.to(peaks.device)
                stray, further = torch.stack((self._stray_rows(peaks), beyond.sum())).tolist()
                self._refuse_stray(stray, where)
                everywhere |= further > 0
        if everywhere:
            del self._kept[:-1]

    def kept(self, where: str) -> Kept:
        if self._settled_in != backward_pass():
            raise NotImplementedError(
                f"Gradient reached {where} from a tensor inside its layer, before any tokens were chosen. Take the "
                "loss from the layer's output, or patch with drop=0."
            )
        return self._kept[0]

    def _candidates(self, keep: Tensor, peaks: Tensor, everywhere: bool) -> list[Kept]:
        """The kept rows; and before those, if it is safe to leave the others out, the ones that gradient can reach."""
        layout = self.layout
        self._reached = None
        if not layout.compact or everywhere or self.choice.ahead is not None:
            return [Kept(layout, keep)]
        reached = layout.reached((peaks != 0) | self.choice.flushed_rows(peaks.device))
        packing = layout.shared(peaks.device)
        self._reached = packing.any(reached) if packing else reached
        return [Kept(layout, keep & self._reached), Kept(layout, keep)]

    def _settle(self, peaks: Tensor, where: str, everywhere: bool) -> None:
        """Makes the kept rows final for this backward pass. It waits for the device once."""
        choice = self.choice
        layout = self.layout
        device = peaks.device
        saving = peaks.new_ones((), dtype=torch.int64) if self._is_final else choice.follow(peaks != 0)
        self.bind()
        assert choice.keep is not None
        keep = choice.keep.to(device)
        candidates = self._candidates(keep, peaks, everywhere)
        live = keep | layout.real(device)
        reached = layout.packing.on(device).any(live if self._reached is None else live & self._reached)
        ahead = choice.ahead
        kept, real, stray, saved, has_moved, unreached = read(
            candidates,
            layout.not_cached(keep).sum(),
            layout.not_cached(live).sum(),
            self._stray_rows(peaks),
            saving,
            (candidates[-1].mask != ahead.mask.to(device) if ahead else keep).sum(),
            (layout.own.on(device).computed & ~reached).sum(),
        )
        self._refuse_stray(stray, where)
        self._kept = [ahead] if ahead and not has_moved else candidates
        self._settled_in = backward_pass()
        self._warn_of_no_gain(device, kept, saved)

        computed = candidates[0].counts[1] + layout.filled_rows
        left_out = layout.packing.skipped, layout.packing.copies, layout.reused_rows, unreached
        dropped = math.prod(layout.shape) - sum(left_out) - computed
        self.counts = self.history.count(kept, real, (*left_out, dropped, computed))

    def _warn_of_no_gain(self, device: torch.device, kept: int, saved: int) -> None:
        choice = self.choice
        if not saved and choice.share < 1:
            self.history.warn_once(
                "Centrifuge drops nothing: without labels it follows your loss, which has gradient on every token. "
                "Pass labels and use the model's loss, or mask yours."
            )
        elif choice.share < 1 or choice.is_given:
            message = too_small(device, math.prod(self.layout.shape), kept, self.weights)
            if message is not None:
                self.history.warn_once(message, TOO_SMALL)


def _contents(x: Tensor) -> tuple[Any, ...]:
    """The same for a view in another shape."""
    return *fingerprint(x)[:3], x.numel()
