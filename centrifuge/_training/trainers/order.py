"""Where a trainer's update stays the same if its rows or its micro-batches change places."""

from typing import Any

from centrifuge._runtime import private

_SUMS = "grpo", "dr_grpo", "dapo", "sapo", "cispo", "vespo", "luspo"
_KNOWN = {"transformers.trainer", *(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "kto", "grpo", "rloo"))}


def _reads_other_ranks(trainer: Any) -> bool:
    """Whether a micro-batch's loss depends on those that other ranks run at the same time."""
    by_entropy = getattr(trainer, "top_entropy_quantile", 1) < 1 or getattr(trainer.args, "use_adaptive_entropy", False)
    return bool(by_entropy or getattr(trainer, "calculate_KL", False))


def rows_may_move(trainer: Any) -> bool:
    """Whether an optimizer step's loss in GRPO or RLOO is the same however its rows are split."""
    by_batch = getattr(trainer, "aux_loss_enabled", False) or getattr(trainer.args, "entropy_coef", 0)
    return not (by_batch or _reads_other_ranks(trainer)) and getattr(trainer, "loss_type", "grpo") in _SUMS


def batches_may_move(trainer: Any) -> bool:
    """A loss of the user's own may carry state from one micro-batch to the next."""
    methods = (getattr(type(trainer), name, None) for name in ("training_step", "compute_loss", private.TRL_LOSS))
    is_known = all(x is None or x.__module__ in _KNOWN for x in methods) and "compute_loss" not in vars(trainer)
    is_coupled = trainer.args.world_size > 1 and _reads_other_ranks(trainer)
    return is_known and trainer.compute_loss_func is None and not is_coupled


def batches_may_change_rank(trainer: Any, items: object) -> bool:
    """Every rank must have data of its own, and divide its losses by the same `items`."""
    is_data_parallel = trainer.args.world_size > 1 and trainer.get_tp_size() == 1
    is_alike = items is None or trainer.args.average_tokens_across_devices
    return is_data_parallel and is_alike and batches_may_move(trainer)
