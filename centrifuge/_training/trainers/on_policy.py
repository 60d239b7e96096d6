"""Keeps an on-policy ratio at 1 in GRPO and RLOO.

TRL scores the old policy in one order and trains in another. The two passes then pack a sequence beside other ones,
and a GPU's kernels round it otherwise. In 16 bits that is enough for GSPO to clip it. But until the optimizer steps,
the old policy is the one that trains. So that pass's own log-probabilities are the old ones, packed alike.
"""

from typing import Any

from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.private import modules_of
from centrifuge._training import provenance
from centrifuge._training.layers.noise import noise_settings
from centrifuge._training.packing.rotary import rotary_limits


def trains_on_generations(trainer: Any) -> bool:
    """Whether it is TRL's GRPO, RLOO or distillation trainer, or a subclass. Their private names are then relied on."""
    homes = "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "trl.trainer.distillation_trainer"
    return any(kind.__module__ in homes for kind in type(trainer).__mro__)


class OldPolicy:
    """It acts only where the stock model's two passes would give the same values."""

    def __init__(self, trainer: Any, config: Any) -> None:
        scoring = getattr(trainer, private.TRL_GENERATE) if trains_on_generations(trainer) else None
        self.trainer = trainer
        is_trls = all(home.startswith("trl.") for home in provenance.homes(scoring))
        self._is_possible = is_trls and not any(rotary_limits(config))  # the two passes are padded to other lengths
        self._generated_at: int | None = None  # the optimizer step
        self._is_current = False
        self._batch: dict[str, Any] = {}

    def has_generated(self) -> None:
        self._generated_at = self.trainer.state.global_step

    def begin_step(self, is_safe: bool) -> None:
        """`is_safe` says that nothing depends on the order of the passes. With dropout, stock's two differ too."""
        is_same_step = self._generated_at == self.trainer.state.global_step
        is_same_policy = self._is_possible and is_safe and is_same_step
        self._is_current = is_same_policy and not noise_settings(modules_of(self.trainer.model))

    def trains_on(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The micro-batch to give the loss. TRL's own keeps its values, for later steps."""
        if not self._is_current:
            return batch
        self._batch = dict(batch)
        return self._batch

    def has_scored(self, log_probs: Tensor) -> None:
        """Takes the training pass's [batch, completion]. The loss reads the old ones only after it."""
        batch = self._batch
        self._batch = {}
        if "old_per_token_logps" in batch:
            batch["old_per_token_logps"] = log_probs.detach()
        if "old_logps" in batch:
            batch["old_logps"] = (log_probs.detach() * batch["completion_mask"]).sum(1)
