"""Gives a trainer the `PrefixSampler`, or says that it would pay."""

from typing import Any

from torch.utils.data import RandomSampler
from transformers import TrainerCallback

from centrifuge._training.history import History
from centrifuge._training.prefixes.sampler import PrefixSampler, saving

_WORTH_SAYING = 0.25


def _batch_sampler(loader: Any) -> Any:
    """The innermost, which accelerate wraps for several ranks."""
    while getattr(loader, "batch_sampler", None) is not None:
        loader = loader.batch_sampler
    return loader


def _samples_a_step(args: Any) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps


class GroupByPrefix(TrainerCallback):
    sampler: PrefixSampler | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        batches = _batch_sampler(train_dataloader)
        if not isinstance(found := getattr(batches, "sampler", None), RandomSampler | PrefixSampler):
            raise ValueError(
                "group_by_prefix takes the place of a trainer's plain shuffling of a data set with a length. This one "
                f"samples by {type(found).__name__}, as with a stream, another train_sampling_strategy, GRPO or RLOO. "
                "Leave one of the two out."
            )
        seed = args.seed if args.data_seed is None else args.data_seed
        self.sampler = batches.sampler = PrefixSampler(train_dataloader.dataset, _samples_a_step(args), seed)

    def on_epoch_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.sampler is not None:
            self.sampler.set_epoch(int(state.epoch or 0))


def suggest(trainer: Any, history: History) -> None:
    loader = trainer.callback_handler.train_dataloader
    size = _samples_a_step(trainer.args)
    shuffles = isinstance(getattr(_batch_sampler(loader), "sampler", None), RandomSampler)
    if shuffles and size > 1 and trainer.is_world_process_zero():
        share = saving(loader.dataset, size)
        if share >= _WORTH_SAYING:
            history.warn_once(
                f"Centrifuge could compute about {share:.0%} fewer tokens if samples with the same prefix were in the "
                "same step. Shuffling separates them. To keep them together, which changes the batches, add "
                "PatchCallback(group_by_prefix=True) to the callbacks, or use centrifuge run --group-by-prefix.",
                "group_by_prefix",
            )
