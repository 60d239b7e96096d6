"""Which rows a step keeps, and what their losses weigh."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import sharding
from centrifuge._runtime.inputs import check_mask
from centrifuge._training.filtering.kept import Kept, read
from centrifuge._training.filtering.received import Received
from centrifuge._training.filtering.rules import RuleInputs, choose, draw, prompt_odds, rate
from centrifuge._training.ops.passes import Saved
from centrifuge._training.ops.visibility import document_starts
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.rows import Packing
from centrifuge._training.settings import Select
from centrifuge._training.step import Batch

_LEAST_PROMPT = 0.05  # of the real rows, from which it pays to see which are attended to


def _seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


class Choice:
    """The kept rows come from `backward_filter`, else the batch, else the model's loss, else the gradient."""

    def __init__(self, layout: Layout, batch: Batch, rule: Select, share: float) -> None:
        self.layout = layout
        self.batch = batch
        self.rule = rule
        self.share = share  # of the rows that is kept
        self.keep: Tensor | None = None
        self.token_loss: Tensor | None = None
        self.weight: Tensor | None = None
        self.probability: Tensor | None = None
        self.ahead: Kept | None = None  # if the rows are known before the loss
        self.overridden = False  # by `backward_filter`
        self._mesh: Any = None
        self._dense_weight: Tensor | None = None
        self._lottery: list[Tensor] = []  # the prompt rows drawn, and their odds
        self._received = Received()
        may_score_prompts = share < 1 and rule != "random" and batch.keep is None
        self._listens = None if may_score_prompts else False  # None: if the batch turns out to have prompts

    def check_batch(self) -> None:
        """Checks the batch's `keep` and `reference_loss` against the layout."""
        batch = self.batch
        layout = self.layout
        if batch.keep is not None:
            keep = check_mask("keep", layout.padded(batch.keep), layout.shape)
            self.keep = batch.keep = keep | layout.virtual(layout.device)
        if batch.reference_loss is not None:
            losses = batch.reference_loss = layout.padded(batch.reference_loss)
            if not isinstance(losses, Tensor) or not losses.is_floating_point() or losses.shape != layout.shape:
                found = f"{losses.dtype} {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
                raise ValueError(f"reference_loss must be a float tensor of shape {list(layout.shape)}; got {found}")

    def share_rows_across(self, mesh: Any) -> None:
        """Tensor-parallel ranks compute on the same rows, whatever their seeds."""
        if self._mesh is None and self.ahead is not None and self.batch.keep is None:
            raise NotImplementedError("With select='random', tensor parallelism must start in the first layer.")
        if self._mesh is None or mesh.size() > self._mesh.size():
            self._mesh = mesh

    def _agreed(self, *tensors: Tensor) -> list[Tensor]:
        return list(tensors) if self._mesh is None else sharding.agree(self._mesh, *tensors)

    def _has_prompts(self) -> bool:
        """Whether the batch has unlabelled prompts. Without labels, it may have."""
        if self.batch.scored is None:
            return True
        scored = self.batch.scored.to(self.layout.device)
        real = self.layout.real(self.layout.device)
        return bool((real & ~scored & self.layout.reached(scored)).sum() > _LEAST_PROMPT * real.sum())

    def listen(self, records: Iterable[Any], packing: Packing) -> None:
        """Collects the attention among a layer's records, by which a prompt's rows are scored."""
        for record in records:
            if record.attention is None or self._listens is False:
                continue
            if self._listens is None:
                self._listens = self._has_prompts()
            if self._listens:
                backend = self.layout.backend
                self._received.note(record.attention, Saved(*record.tensors), packing, self.layout.shape[1], backend)

    def flushed_rows(self, device: torch.device) -> Tensor:
        """The rows of prefixes on which earlier micro-batches have left gradient."""
        rows = None if self.layout.cached is None else self.layout.cached.flushed_rows()
        return torch.zeros(self.layout.shape, dtype=torch.bool, device=device) if rows is None else rows.to(device)

    def _with_earlier(self, keep: Tensor) -> Tensor:
        """A row is kept if an earlier micro-batch has kept its loss, or named it to `backward_filter`."""
        earlier = None if self.layout.cached is None else self.layout.cached.rows_kept_earlier()
        return keep if earlier is None else keep | earlier.to(keep.device)

    def rows_ahead(self) -> Kept | None:
        """The kept rows, if they do not depend on the loss. Call it once a layer has read the mask."""
        if self.ahead is not None:
            return self.ahead
        keep = self.batch.keep
        if keep is None and self.batch.labelled is not None and self.rule == "random" and self.share < 1:
            keep = self._drawn_ahead(self.batch.labelled.to(self.layout.device))
        if keep is None:
            return None
        self._keep_ahead = keep
        self.ahead = Kept(self.layout, self._with_earlier(keep))
        read([self.ahead])
        return self.ahead

    def _drawn_ahead(self, labelled: Tensor) -> Tensor:
        layout = self.layout
        with torch.random.fork_rng([]):  # the layers must draw what the stock ones do
            generator = torch.Generator(layout.device).manual_seed(_seed())
        real = layout.real(layout.device)
        packing = layout.shared(layout.device)
        if packing:
            labelled = packing.any(labelled) & packing.computed
            real = real & packing.computed
        keep = draw(self.share * labelled, generator) | draw(self.share * (real & ~labelled), generator)
        (keep,) = self._agreed(keep | layout.virtual(layout.device))
        return packing.spread(keep) if packing else keep

    def _chosen(self, evidence: RuleInputs, real: Tensor) -> tuple[Tensor, Tensor]:
        """A rule sees a shared row once, with the mean of its labelled copies. A callable sees the batch."""
        if not (packing := self.layout.shared(real.device)):
            return choose(self.rule, self.share, evidence, real, self._received)
        if callable(self.rule):
            keep, probability = choose(self.rule, self.share, evidence, real & packing.computed, self._received)
            return keep, probability.where(evidence.active, packing.spread(probability))
        count = packing.summed(evidence.labelled.float())

        def merged(x: Tensor | None, among: Tensor | int) -> Any:
            return x if x is None else packing.summed(x.to(real.device).where(evidence.labelled, 0)) / among

        means = (
            merged(x, count.clamp(min=1)) for x in (evidence.token_loss, evidence.entropy, evidence.reference_loss)
        )
        once = RuleInputs(next(means), count > 0, next(means), next(means), merged(evidence.emphasis, 1))
        keep, probability = choose(self.rule, self.share, once, real & packing.computed, self._received)
        return packing.spread(keep), packing.spread(probability)

    def thin(self, evidence: RuleInputs) -> Tensor:
        """Chooses the rows, and returns the factor by which each row's loss makes up for those dropped."""
        active = evidence.active
        real = self.layout.not_cached(self.layout.real(evidence.labelled.device))
        if self.batch.keep is not None:
            keep = self.batch.keep.to(active.device)
            probability = torch.where(active, rate(keep, active), rate(keep, real & ~active))
        elif self.ahead is not None:
            _seed()  # now that the layers have drawn, so that the next step keeps other rows
            keep = self._keep_ahead.to(active.device)
            probability = torch.full_like(evidence.token_loss, self.share)
        else:
            evidence.reference_loss = self.batch.reference_loss
            keep, probability = self._agreed(*self._chosen(evidence, real))
        virtual = self.layout.virtual(keep.device)
        self.keep = self._with_copies(keep | virtual)
        self.probability = probability.masked_fill(virtual, 1)
        return torch.where((keep | virtual) & active, 1 / self.probability, 0)

    def _with_copies(self, keep: Tensor) -> Tensor:
        """The mask, with all copies of each kept row, as they were computed as one."""
        keep = self._with_earlier(keep)
        return packing.any(keep) if (packing := self.layout.shared(keep.device)) else keep

    def select(self, evidence: RuleInputs, items: Tensor) -> None:
        """Chooses rows and weights for the model's own loss, the sum of the token losses over `items`."""
        self.weight = self.thin(evidence) / items
        self.token_loss = evidence.token_loss
        self._dense_weight = evidence.labelled / items

    def override(self, keep: Tensor) -> None:
        self.keep = self._with_copies(check_mask("keep", keep, self.layout.shape).to(self.layout.device, copy=True))
        self.weight = self._dense_weight
        self.probability = None
        self.overridden = True
        self._received = Received()

    @property
    def is_given(self) -> bool:
        return self.overridden or self.batch.keep is not None

    def follow(self, active: Tensor) -> Tensor:
        """Keeps the rows with gradient and a share of each prompt. Returns how many rows that saves."""
        share = self.share
        device = active.device
        layout = self.layout
        real = layout.real(device)
        position = layout.positions(device)
        starts = layout.starts(device)
        document = document_starts(starts)
        first_active = torch.full_like(document, layout.shape[1])
        first_active.scatter_reduce_(1, document, position.masked_fill(~active, layout.shape[1]), "amin")
        prompt = real & (position < first_active.gather(1, document) % layout.shape[1])  # none active: no prompt
        if layout.looks_ahead:
            prompt = real & layout.reached(active) & ~active
        real = layout.not_cached(real)
        prompt = layout.not_cached(prompt | (self.flushed_rows(device) & ~active))
        weight = active.float()
        distinct = real
        if packing := layout.shared(device):
            active = packing.any(active)
            prompt = packing.any(prompt)
            distinct = real & packing.computed
        if not self._lottery:
            odds = torch.where(
                prompt, prompt_odds(self._received(weight), share, prompt & distinct, distinct), share * real
            )
            self._lottery = [real, odds] if share == 1 else self._agreed(draw(odds), odds)
        drawn, odds = map(packing.spread, self._lottery) if packing else self._lottery
        virtual = layout.virtual(device)
        self.keep = self._with_earlier(active | virtual | (real if share == 1 else prompt & drawn))
        self.weight = None
        self.probability = torch.where(prompt & ~virtual, odds, 1.0)
        has_next = F.pad((real & ~starts)[:, 1:], (0, 1))  # a document's last row never has a loss
        return (real & has_next & ~self.keep).sum() + layout.reused_rows + layout.filled_rows
