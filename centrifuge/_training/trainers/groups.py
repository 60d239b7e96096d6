"""TRL shuffles a generation's completions over its micro-batches. This puts those of one prompt together again."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import private

Batch = dict[str, Any]
_SUMS = "grpo", "dr_grpo", "dapo", "sapo", "cispo", "vespo", "luspo"
_BY_PROMPT = "prompt_ids", "prompt_mask"
_BY_COMPLETION = "completion_ids", "completion_mask", "tool_mask", "logps"


def _is_a_sum(trainer: Any) -> bool:
    """Whether an optimizer step's loss is the same however its rows are split."""
    by_batch = getattr(trainer, "top_entropy_quantile", 1) < 1 or getattr(trainer, "aux_loss_enabled", False)
    bonus = getattr(trainer.args, "entropy_coef", 0) or getattr(trainer.args, "use_adaptive_entropy", False)
    return not (by_batch or bonus) and getattr(trainer, "loss_type", "grpo") in _SUMS


def _regrouped(batches: list[Batch], multiple: int) -> list[Batch]:
    """Left as they are if they hold anything but text, such as images."""
    if not all(isinstance(x, Tensor) for batch in batches for x in batch.values()):
        return batches
    rows = {name: x for name, x in batches[0].items() if x.dim()}
    trimmed = {name for name, x in rows.items() if x.dim() == 2 and name.endswith(_BY_COMPLETION)}
    if any(x.dim() > 1 and name not in (*trimmed, *_BY_PROMPT) for name, x in rows.items()):
        return batches
    longest = max(batch["completion_ids"].shape[1] for batch in batches)
    for name in rows:
        parts = [batch[name] for batch in batches]
        rows[name] = torch.cat([F.pad(x, (0, longest - x.shape[1])) if name in trimmed else x for x in parts])
    prompts = torch.cat([rows[name] for name in _BY_PROMPT], 1).unique(dim=0, return_inverse=True)[1]
    found = []
    for batch, index in zip(batches, prompts.argsort(stable=True).chunk(len(batches)), strict=True):
        used = int((rows["completion_mask"][index].any(0) * torch.arange(1, longest + 1, device=index.device)).max())
        length = -(-max(used, 1) // multiple) * multiple
        found.append(batch | {name: x[index, :length] if name in trimmed else x[index] for name, x in rows.items()})
    return found


def keep_together(trainer: Any) -> Callable[[], object]:
    """From the trainer's next generation on. Returns what undoes it."""

    def regroup(batches: list[Batch], done: int) -> None:
        """Rows move only between micro-batches that meet the same optimizer steps, on every pass over them."""
        passes, together = range(trainer.num_iterations), trainer.args.gradient_accumulation_steps
        for _, alike in itertools.groupby(
            range(len(batches)), lambda i: [(done + each * len(batches) + i) // together for each in passes]
        ):
            places = list(alike)
            part = slice(places[0], places[-1] + 1)
            batches[part] = _regrouped(batches[part], getattr(trainer, "pad_to_multiple_of", None) or 1)

    has_groups = hasattr(trainer, "num_generations") and hasattr(trainer, "num_iterations")
    return private.after_generation(trainer, regroup) if has_groups and _is_a_sum(trainer) else lambda: None
