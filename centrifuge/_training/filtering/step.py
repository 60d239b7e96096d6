"""The state of one forward pass. It travels with that pass's graph, on the nodes that need it."""

from torch import Tensor

from centrifuge._training.filtering.audit import Audit
from centrifuge._training.filtering.choice import Batch, Choice
from centrifuge._training.history import History
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.rows import Packing
from centrifuge._training.settings import Settings


class Step:
    """The state of one forward pass and its backward. With no `drop` it is exact, and only says what it computed."""

    def __init__(
        self, settings: Settings, drop: float | None, history: History, batch: Batch, virtual_tokens: int
    ) -> None:
        self.settings, self.history, self.filters = settings, history, drop is not None
        self.saving_layers = 0  # whose activations make a head's logits small enough to keep
        self.layout = Layout(settings.backend, virtual_tokens, settings.compact is not False)
        self.choice = Choice(self.layout, batch, settings.rule, 1 - (drop or 0))
        self.audit = Audit(self.choice, history)

    def enter(self, hidden: Tensor) -> None:
        """Takes the shape from the first layer's input."""
        if not self.layout.shape:
            self.layout.shape, self.layout.device = tuple(hidden.shape[:2]), hidden.device
            self.layout.packing = Packing(self.layout.shape, hidden.device)
            self.choice.check_batch()

    def finished(self) -> "Step":
        """Ends the forward pass, and returns the step."""
        if not self.filters and self.layout.shape:
            packing, scored, real = self.layout.packing, self.choice.batch.scored, self.layout.real(self.layout.device)
            self.choice.keep, present = (
                real if scored is None else real | scored.to(real.device),
                packing.count + packing.copies,
            )
            cached = self.layout.from_cache[0]
            fates = packing.skipped, packing.copies, cached, 0, 0, packing.count - cached
            self.audit.counts = self.history.count(present, present, fates)
        return self


class StepView:
    """What the latest training step kept. Row t is the position that predicts token t + 1."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def _copy(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else x.clone()

    @property
    def keep(self) -> Tensor | None:
        """[batch, seq] bool. If filtering follows a loss of your own, None until the backward has run."""
        return self._copy(self._step.choice.keep)

    @property
    def token_loss(self) -> Tensor | None:
        """[batch, seq] cross-entropy, detached, 0 where there is no label. None without labels."""
        return self._copy(self._step.choice.token_loss)

    @property
    def weight(self) -> Tensor | None:
        """[batch, seq]: the model's loss has the gradient of `(weight * token_loss).sum()`."""
        return self._copy(self._step.choice.weight)

    @property
    def rows(self) -> dict[str, int] | None:
        """The "padding", "shared", "cached", "no_gradient", "dropped" and "computed" ones.

        A filtered pass has them once its backward has run.
        """
        return self._step.audit.counts and dict(self._step.audit.counts)
