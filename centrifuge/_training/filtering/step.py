"""The state of one filtered pass. It travels with that pass's graph, on the nodes that need it."""

import functools

from torch import Tensor

from centrifuge._training.filtering import loss
from centrifuge._training.filtering.audit import Audit
from centrifuge._training.filtering.choice import Choice
from centrifuge._training.filtering.rules import RuleInputs
from centrifuge._training.history import History
from centrifuge._training.packing.loss import Logits, token_losses
from centrifuge._training.settings import Settings
from centrifuge._training.step import Batch, Report, Step, loss_divisor


class FilteredStep(Step):
    """Its losses have the stock value, and the gradient of the rows that it chooses."""

    filters = True

    def __init__(self, settings: Settings, history: History, batch: Batch, virtual_tokens: int, drop: float) -> None:
        super().__init__(settings, history, batch, virtual_tokens)
        self.choice = Choice(self.layout, batch, settings.rule, 1 - drop)
        self.audit = Audit(self.choice, history)

    def enter(self, hidden: Tensor) -> None:
        super().enter(hidden)
        self.choice.check_batch()

    def end_forward(self) -> None:
        """The rows' fates are known only in the backward."""

    def report(self) -> Report:
        return Report(self.choice.keep, self.choice.token_loss, self.choice.weight, self.audit.counts)

    def named_rows(self) -> Tensor | None:
        return self.choice.keep if self.choice.overridden else None

    def mean_loss(self, logits: Logits, targets: Tensor, items: Tensor | int | None, ignore: int) -> Tensor:
        if self.choice.token_loss is not None:
            raise NotImplementedError(
                "The model's loss function ran twice for one forward pass, and only one loss can select rows. "
                "Leave out labels, and compute a masked loss from the logits."
            )
        losses, entropy = token_losses(logits, targets, ignore, self.settings.backend, self.audit.mark_zero_outside)
        labelled = (targets != ignore).to(losses.device)
        divisor = loss_divisor(items, labelled)
        self.choice.select(RuleInputs(losses.detach(), labelled, entropy), divisor)
        return loss.SelectedMean.apply(self, self.audit, losses, divisor)

    def for_own_loss(self, labelled: Tensor, entropy: Tensor | None, per_token: list[Tensor]) -> list[Tensor]:
        """Copies of the outputs, whose gradient chooses the rows."""
        token_loss = self.on_all_rows(-per_token[0].detach().float().masked_fill(~labelled, 0))
        self.choice.token_loss = token_loss
        if entropy is not None:
            entropy = self.on_all_rows(entropy.detach().float())
        evidence = RuleInputs(token_loss, self.on_all_rows(labelled), entropy)
        return list(loss.Thinned.apply(self, self.audit, evidence, *per_token))

    def thin_at_logits(self, logits: Tensor, targets: Tensor) -> None:
        """For a loss that someone else computes from the logits, a term for each row. Its gradient chooses the rows."""
        shape = self.layout.shape
        if not logits.shape[:2] == targets.shape == shape:
            raise NotImplementedError(
                f"To select tokens, Centrifuge needs logits and labels for all {list(shape)} rows; got "
                f"{list(logits.shape)} and {list(targets.shape)}. Patch with drop=0."
            )
        losses, entropy = token_losses(Logits(logits.detach()), targets, -100, self.settings.backend)
        self.choice.token_loss = losses
        evidence = RuleInputs(losses, (targets != -100).to(losses.device), entropy)
        logits.register_hook(functools.partial(loss.thin_gradient_of_logits, self.audit, evidence))
