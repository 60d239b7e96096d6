"""The state of one forward pass. It travels with that pass's graph, on the nodes that need it."""

from torch import Tensor

from centrifuge._training.selection.audit import Audit, History
from centrifuge._training.selection.choice import Batch, Choice
from centrifuge._training.selection.layout import Layout
from centrifuge._training.selection.settings import Settings


class Step:
    def __init__(self, settings: Settings, drop: float, history: History, batch: Batch, virtual_tokens: int) -> None:
        self.settings, self.history = settings, history
        self.layout = Layout(settings.backend, virtual_tokens, settings.compact is not False)
        self.choice = Choice(self.layout, batch, settings.rule, 1 - drop)
        self.audit = Audit(self.choice, history)

    def enter(self, hidden: Tensor) -> None:
        """Takes the shape from the first layer's input."""
        if not self.layout.shape:
            self.layout.shape, self.layout.device = tuple(hidden.shape[:2]), hidden.device
            self.choice.check_batch()


class StepView:
    """What the latest training step kept. Row t is the position that predicts token t + 1."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def _copy(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else x.clone()

    @property
    def keep(self) -> Tensor | None:
        """[batch, seq] bool. Without labels or `backward_filter`, None until the backward has run."""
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
        """How many were "padding", "shared", "no_gradient", "dropped" and "computed". None until the backward."""
        return self._step.audit.counts and dict(self._step.audit.counts)
