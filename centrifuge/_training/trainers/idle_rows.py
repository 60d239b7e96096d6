"""Whether enough of a step's rows can get no gradient, so that it pays to skip their backward."""

import itertools
from typing import Any

import torch
from torch import nn

from centrifuge._training.layers import parallelism
from centrifuge._training.prefixes import tokens
from centrifuge._training.prefixes.finder import key_by_token, packed_length

_LEAST_SHARE = 1 / 8  # of the step's distinct rows


def share(batches: list[Any], learns: list[bool]) -> float:
    """Takes a flag for each sequence. A prompt is idle only if all of its completions are."""
    if all(learns):
        return 0
    keys = [key_by_token(words) for batch in tokens.read_all(batches) for words in batch[""].words()]
    return 1 - packed_length(list(itertools.compress(keys, learns))) / packed_length(keys)


def share_in_trl(trainer: Any, batches: list[dict[str, Any]]) -> float:
    """A sequence with no advantage gets no gradient, unless the loss has another term."""
    has_entropy_term = getattr(trainer.args, "entropy_coef", 0) or getattr(trainer.args, "use_adaptive_entropy", False)
    has_kl_term = getattr(trainer, "beta", 0) and "old_logps" not in batches[0]  # RLOO's is a part of its reward
    if has_entropy_term or has_kl_term or getattr(trainer, "aux_loss_enabled", False) or "advantages" not in batches[0]:
        return 0
    advantages = (batch["advantages"] for batch in batches)
    return share(batches, [flag for x in advantages for flag in x.reshape(len(x), -1).ne(0).any(1).tolist()])


def is_enough(idle_share: float, model: nn.Module, device: torch.device) -> bool:
    """Ranks that share the model's weights must all call it, and get one answer."""
    return bool(parallelism.largest_over_ranks([int(idle_share >= _LEAST_SHARE)], [*model.modules()], device)[0])
