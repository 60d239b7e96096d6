"""Decides which savings across a step's micro-batches leave a trainer's update as it is.

Each is allowed only where a rule shows that it is safe. Code that we have not read may do anything.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training import provenance
from centrifuge._training.layers import parallelism
from centrifuge._training.model import order
from centrifuge._training.prefixes import gradients
from centrifuge._training.trainers import others

# The modules of the trainers whose step is a sum over the micro-batches, with nothing carried from one to the next.
_ADDS_UP = {
    *("transformers.trainer", "transformers.trainer_seq2seq", "transformers.trainer_pt_utils"),
    *("trl.extras.profiling", "contextlib", "builtins"),
    *(
        f"trl.trainer.{name}_trainer"
        for name in ("base", "sft", "dpo", "kto", "grpo", "rloo", "reward", "distillation")
    ),
    "centrifuge._training.trainers.wrapping",
}
# Their trainers and callbacks leave the gradients alone until the step's last backward.
_LEAVES_GRADIENTS = (
    "transformers",
    "accelerate",
    "torch",
    "contextlib",
    "builtins",
    "centrifuge",
    *provenance.FRAMEWORKS,
)
# The methods of a trainer that run before a step's first forward or after its last backward, by their names.
_OUTSIDE_THE_STEP = re.compile(
    r"^(__\w+__|train|_?log.*)$|save|load|eval|predict|checkpoint|optimizer|scheduler|learning_rate|sampler|dataset"
    r"|signature|hub|model_card|callback|create_|generate|reward|tokenize"
)
# GRPO's losses that are sums over the sequences.
_SUMS = "grpo", "dr_grpo", "dapo", "sapo", "cispo", "vespo", "luspo"


@dataclass(frozen=True)
class TrainerCode:
    """The first method in a trainer's step that stands in the way of each saving, if any does."""

    may_depend_on_order: str | None
    may_touch_gradients: str | None


@dataclass(frozen=True)
class Obstacles:
    """Why each saving could change the update. None: it is safe."""

    holding: str | None  # a prefix's gradient, until the last micro-batch that has the prefix
    reordering: str | None  # the micro-batches
    exchanging: str | None  # the micro-batches between ranks
    regrouping: str | None  # the sequences into other micro-batches


def _methods_in_the_step(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Each definition of a method that a library's trainer has, by a subclass, a monkeypatch or the instance too.

    A method with a new name runs only if one of these calls it.
    """
    kinds = type(trainer).__mro__
    names = {name for kind in kinds if kind.__module__.startswith(("transformers.", "trl.")) for name in vars(kind)}
    for owner, table in ((type(trainer), vars(trainer)), *((kind, vars(kind)) for kind in kinds)):
        for name, code in table.items():
            if name in names and callable(code) and not _OUTSIDE_THE_STEP.search(name):
                yield f"{owner.__name__}.{name}", code
    yield "Accelerator.backward", trainer.accelerator.backward


def _leaves_gradients(code: Any) -> bool:
    return all(home.partition(".")[0] in _LEAVES_GRADIENTS for home in provenance.homes(code))


def read_code(trainer: Any) -> TrainerCode:
    """Call it before the trainer's methods are wrapped."""
    by_order = list[str]()
    by_gradients = list[str]()
    for name, code in _methods_in_the_step(trainer):
        homes = [*provenance.homes(code)]
        if not all(home in _ADDS_UP or home.startswith(("accelerate.", "torch.")) for home in homes):
            by_order.append(name)
        if not _leaves_gradients(code):
            by_gradients.append(name)
    for name in ("compute_loss_func", "label_smoother"):
        if not provenance.is_known(getattr(trainer, name, None)):
            by_order.append(name)
            by_gradients.append(name)
    return TrainerCode(next(iter(by_order), None), next(iter(by_gradients), None))


def _callback_obstacle(trainer: Any) -> str | None:
    for callback in trainer.callback_handler.callbacks:
        method = getattr(callback, "on_substep_end", None)
        if not _leaves_gradients(method):
            return (
                f"{type(callback).__name__}.on_substep_end may read or change the gradient between micro-batches. "
                "Move its work to on_pre_optimizer_step"
            )
    return None


def _reads_other_ranks(trainer: Any) -> str | None:
    """What makes a micro-batch's loss depend on its other sequences, and on those that other ranks run with it."""
    if getattr(trainer, "top_entropy_quantile", 1) < 1:
        return "top_entropy_quantile"
    if getattr(trainer.args, "use_adaptive_entropy", False):
        return "use_adaptive_entropy"
    return "KTO's KL term" if getattr(trainer, "calculate_KL", False) else None


def _is_a_mean_over_the_batch(trainer: Any) -> str | None:
    """What makes a sequence's weight in GRPO or RLOO depend on its micro-batch."""
    if getattr(trainer, "loss_type", "grpo") not in _SUMS:
        return f"the {trainer.loss_type} loss"
    if getattr(trainer.args, "entropy_coef", 0):
        return "the entropy bonus"
    return "the balancing loss" if getattr(trainer, "aux_loss_enabled", False) else None


def obstacles(trainer: Any, code: TrainerCode, batches: list[Any], items: object) -> Obstacles:
    """For one step's micro-batches, whose losses are divided by `items`."""
    models = others.on_the_micro_batches(trainer)
    patches = [(patch, model) for model in models if (patch := patch_of(model, TRAINING)) is not None]

    holding = _callback_obstacle(trainer) or gradients.hook_obstacle(trainer.model.parameters())
    if code.may_touch_gradients and parallelism.is_under_deepspeed():
        holding = holding or (
            f"{code.may_touch_gradients} may use the gradient, and DeepSpeed hides whether it does. Use the library's "
            "own trainer, or FSDP2"
        )

    reordering = holding
    if code.may_depend_on_order:
        reordering = reordering or (
            f"{code.may_depend_on_order} may depend on the order of the micro-batches. Sort your data by prefix, or "
            "use group_by_prefix"
        )
    for patch, model in patches:
        reordering = reordering or order.state_between_passes(patch, batches) or order.unknown_code(patch, model)
        if not patch.has_run and trainer.get_tp_size() > 1:
            reordering = reordering or "tensor parallelism may hook the gradients in the model's first pass"
    coupling = _reads_other_ranks(trainer)
    if coupling and trainer.args.world_size > 1:
        reordering = reordering or (
            f"{coupling} depends on what the other ranks run at the same time. Sort your data by prefix, or use "
            "group_by_prefix"
        )

    exchanging = reordering
    if items is not None and not trainer.args.average_tokens_across_devices:
        exchanging = (
            exchanging
            or "each rank divides its loss by its own count of tokens. Set average_tokens_across_devices=True"
        )

    regrouping = reordering
    if cause := coupling or _is_a_mean_over_the_batch(trainer):
        regrouping = regrouping or (
            f"{cause} depends on which sequences are in a micro-batch. Turn it off, or put a whole group into one "
            "micro-batch"
        )
    for patch, _ in patches:
        regrouping = regrouping or order.dependence_on_the_batch(patch, batches)
    return Obstacles(holding, reordering, exchanging, regrouping)
