"""The state of one forward pass. It travels with that pass's graph, on the nodes that need it."""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends, sharding
from centrifuge._runtime.inputs import check_mask
from centrifuge._training.ops.rows import Rows, backward_pass
from centrifuge._training.ops.visibility import Visibility, document_starts
from centrifuge._training.selection.rules import Evidence, choose, draw, rate
from centrifuge._training.selection.settings import Settings
from centrifuge._training.selection.size import too_small


def _row_peaks(gradient: Any) -> Tensor:
    """The largest magnitude in each row. `!= 0` counts NaN as gradient, and `> 0` does not."""
    gradient = gradient.flatten(2)
    peaks: Any = torch.maximum(gradient.amax(2), -gradient.amin(2))
    return peaks.full_tensor() if sharding.is_sharded(peaks) else peaks


def _seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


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


@dataclass
class Batch:
    """What the caller passed for Centrifuge to read, each [batch, seq]."""

    keep: Tensor | None = None
    reference_loss: Tensor | None = None
    labelled: Tensor | None = None  # if the model's own loss will be computed


class Step:
    """The kept rows come from `backward_filter`, else the batch, else the model's loss, else the gradient."""

    def __init__(self, settings: Settings, drop: float, history: History, batch: Batch, virtual_tokens: int) -> None:
        self.settings, self.share, self.history = settings, 1 - drop, history
        self.batch, self.virtual_tokens = batch, virtual_tokens
        self.shape: tuple[int, ...] = ()
        self.device = torch.device("cpu")
        self.visibility: Visibility | None = None
        self.keep: Tensor | None = None
        self.token_loss: Tensor | None = None
        self.weight: Tensor | None = None
        self.probability: Tensor | None = None
        self.overridden = False
        self.layers: list[tuple[int, str | None]] = []  # each one's weights for a token, and why it has no plan
        self._ahead: Rows | None = None
        self._mesh: Any = None
        self._backends: dict[torch.device, str] = {}
        self._dense_weight: Tensor | None = None
        self._lottery: Tensor | None = None
        self._bound_in: int | None = None  # the backward pass for which `keep` is final
        self._rows: tuple[int, Rows] | None = None
        self._vouched: tuple[weakref.ref[Tensor], int, Rows] | None = None

    def enter(self, hidden: Tensor) -> None:
        """Takes the shape from the first layer's input, and checks the batch against it."""
        if self.shape:
            return
        self.shape, self.device, batch = tuple(hidden.shape[:2]), hidden.device, self.batch
        if batch.labelled is not None and batch.labelled.shape != self.shape:
            batch.labelled = None  # the loss says what is wrong
        if batch.keep is not None:
            self.keep = batch.keep = check_mask("keep", self._padded(batch.keep), self.shape) | self._virtual()
        if batch.reference_loss is not None:
            losses = batch.reference_loss = self._padded(batch.reference_loss)
            if not isinstance(losses, Tensor) or not losses.is_floating_point() or losses.shape != self.shape:
                found = f"{losses.dtype} {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
                raise ValueError(f"reference_loss must be a float tensor of shape {list(self.shape)}; got {found}")

    def _padded(self, x: Any) -> Any:
        """The caller's rows, after the virtual tokens that it does not know of."""
        if not isinstance(x, Tensor) or not x.dim():
            return x
        missing = self.virtual_tokens if x.shape[-1] + self.virtual_tokens == self.shape[1] else 0
        return F.pad(x.detach().to(self.device), (missing, 0))

    def _virtual(self) -> Tensor:
        return self._positions(self.device) < self.virtual_tokens

    def share_rows_across(self, mesh: Any) -> None:
        """Tensor-parallel ranks compute on the same rows, whatever their seeds."""
        if self._mesh is None and self._ahead is not None and self.batch.keep is None:
            raise NotImplementedError("With select='random', tensor parallelism must start in the first layer.")
        if self._mesh is None or mesh.size() > self._mesh.size():
            self._mesh = mesh

    def _agreed(self, *tensors: Tensor) -> list[Tensor]:
        return list(tensors) if self._mesh is None else sharding.agree(self._mesh, *tensors)

    def rows_ahead(self, device: torch.device) -> Rows | None:
        """The kept rows, if they do not depend on the loss. Call it once a layer has read the mask."""
        keep, labelled = self.batch.keep, self.batch.labelled
        if self._ahead is None:
            if keep is None and labelled is not None and self.settings.select == "random" and self.share < 1:
                with torch.random.fork_rng([]):  # the layers must draw what the stock ones do
                    generator = torch.Generator(self.device).manual_seed(_seed())
                labelled = labelled.to(self.device)
                parts = [draw(self.share * rows, generator) for rows in (labelled, self._real(self.device) & ~labelled)]
                (keep,) = self._agreed(parts[0] | parts[1] | self._virtual())
            if keep is None:
                return None
            self._ahead = self._make_rows(keep, int(keep.sum()))
        return self._ahead.on(device)

    def saved_for(self, rows: Rows) -> bool:
        """Whether these are the rows whose activations were saved."""
        if self._ahead is not None and self._ahead.on(rows.keep.device) is rows:
            return True
        self.history.warn_once(
            "Centrifuge is computing activations again, as it saved them for other rows than those with gradient. "
            "Pass keep= to the model, or leave out labels when you compute your own loss."
        )
        return False

    def _real(self, device: torch.device) -> Tensor:
        if self.visibility is None or self.visibility.key_mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=device)
        return self.visibility.key_mask.to(device)

    def _positions(self, device: torch.device) -> Tensor:
        return torch.arange(self.shape[1], device=device).expand(self.shape)

    def thin(self, evidence: Evidence) -> Tensor:
        """Chooses the rows, and returns the factor by which each row's loss makes up for those dropped."""
        active, real = evidence.active, self._real(evidence.labelled.device)
        if self.batch.keep is not None:
            keep = self.batch.keep.to(active.device)
            probability = torch.where(active, rate(keep, active), rate(keep, real & ~active))
        elif self._ahead is not None:
            _seed()  # now that the layers have drawn, so that the next step keeps other rows
            keep, probability = self._ahead.keep.to(active.device), torch.full_like(evidence.token_loss, self.share)
        else:
            evidence.reference_loss = self.batch.reference_loss
            keep, probability = self._agreed(*choose(self.settings.select, self.share, evidence, real))
        virtual = self._virtual().to(keep.device)
        self.keep, self.probability = keep | virtual, probability.masked_fill(virtual, 1)
        return torch.where(self.keep & active, 1 / self.probability, 0)

    def select(self, evidence: Evidence, items: Tensor) -> None:
        """For the model's own loss, the sum of the token losses over `items`."""
        self.weight = self.thin(evidence) / items
        self.token_loss, self._dense_weight = evidence.token_loss, evidence.labelled / items

    def override(self, keep: Tensor) -> None:
        self.keep = check_mask("keep", keep, self.shape).to(self.device, copy=True)
        self.weight, self.probability, self.overridden = self._dense_weight, None, True

    @property
    def _is_given(self) -> bool:
        return self.overridden or self.batch.keep is not None

    def bind(self) -> None:
        """Says that this backward pass goes through the loss for which `keep` was selected."""
        self._bound_in = backward_pass()

    def _follow(self, active: Tensor) -> Tensor:
        """Keeps the rows with gradient and a share of each prompt. Returns how many rows that saves."""
        share, real, position = self.share, self._real(active.device), self._positions(active.device)
        first = self.visibility.first if self.visibility else None
        starts = position == (0 if first is None else first.to(active.device))
        document = document_starts(starts)
        first_active = torch.full_like(document, self.shape[1])
        first_active.scatter_reduce_(1, document, position.masked_fill(~active, self.shape[1]), "amin")
        prompt = real & (position < first_active.gather(1, document) % self.shape[1])  # none active: no prompt
        if self._lottery is None:
            self._lottery = real if share == 1 else self._agreed(draw(share * real))[0]
        virtual = position < self.virtual_tokens
        self.keep = active | virtual | (real if share == 1 else prompt & self._lottery)
        self.weight, self.probability = None, torch.where(prompt & ~virtual, share, 1.0)
        has_next = F.pad((real & ~starts)[:, 1:], (0, 1))  # a document's last row never has a loss
        return (real & has_next & ~self.keep).sum()

    def _stray_rows(self, peaks: Tensor) -> Tensor:
        if self.keep is None or peaks.shape != self.shape or not (self._is_given or self._bound_in == backward_pass()):
            return peaks.new_zeros((), dtype=torch.int64)
        return ((peaks > 0) & ~self.keep.to(peaks.device)).sum()

    def _refuse_stray(self, count: int, where: str) -> None:
        if not count:
            return
        way_out = (
            "Mask the loss with the same `keep` (with labels, set the others to -100), or keep those rows."
            if self._is_given
            else "A second loss on the logits or hidden states does that. Mask it with "
            "centrifuge.last_step(model).keep, or name the rows with centrifuge.backward_filter(loss, keep)."
        )
        raise RuntimeError(f"Gradient reached {count} dropped rows at {where}, and would be lost. {way_out}")

    def _make_rows(self, keep: Tensor, count: int) -> Rows:
        return Rows(keep, self.row_backend(keep.device), count)

    def row_backend(self, device: torch.device) -> str:
        if device not in self._backends:
            self._backends[device] = backends.choose(self.settings.backend, device, torch.float32)
        return self._backends[device]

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
        following = not self._is_given and self._bound_in != backward_pass()
        saving = self._follow(peaks != 0) if following else peaks.new_ones((), dtype=torch.int64)
        self.bind()
        assert self.keep is not None
        keep = self.keep.to(peaks.device)
        ahead = self._ahead and self._ahead.on(peaks.device)
        counts = keep.sum(), (keep | self._real(keep.device)).sum(), self._stray_rows(peaks), saving
        count, real, stray, saved, moved = torch.stack(
            (*counts, (keep != ahead.keep if ahead else keep).sum())
        ).tolist()
        self._refuse_stray(stray, where)
        if not saved and self.share < 1:
            self.history.warn_once(
                "Centrifuge drops nothing: without labels it follows your loss, which has gradient on every token. "
                "Pass labels and use the model's loss, or mask yours."
            )
        elif (self.share < 1 or self._is_given) and (
            message := too_small(keep.device, keep.numel(), count, self.layers)
        ):
            self.history.warn_once(message, "size")
        self.history.kept += count
        self.history.real += real
        self._rows = backward_pass(), ahead if ahead and not moved else self._make_rows(keep, count)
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
