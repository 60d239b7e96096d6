"""Plans each of a trainer's optimizer steps, and takes its micro-batches through the plan."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime import private
from centrifuge._runtime.swapping import all_swapped, swapped
from centrifuge._training.model import sharing
from centrifuge._training.prefixes import ranks
from centrifuge._training.prefixes.accumulation import Accumulation
from centrifuge._training.trainers import groups, order, verifying


class Steps:
    """Wraps the trainer's methods until `remove`. GRPO and RLOO have no micro-batches before they generate."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.generates = trainer, private.has_generations(trainer)
        self._accumulation: Accumulation | None = None
        self._left, self._turn = 0, ExitStack()  # micro-batches of this step; and what ends the one that runs
        self._batches: list[Any] = []  # of this step, until its first turn
        self._train_on: Callable[[Any], Any] = lambda _: None
        self._is_verifying = False
        wrappers: dict[str, Callable[..., Any]] = {"training_step": self._train}
        if self.generates:
            wrappers |= {private.TRL_PREPARE: self._prepare, private.TRL_SCORE: self._score}
        self._wrappers = all_swapped(
            (vars(trainer), name, functools.partial(wrapper, getattr(trainer, name)))
            for name, wrapper in wrappers.items()
        )

    def remove(self) -> None:
        self._end()
        self._wrappers.close()

    def _end(self) -> None:
        if self._accumulation is not None:
            self._accumulation.close()
        self._accumulation = None

    def _patches(self, *models: Any) -> list[Any]:
        found = (patch_of(model, TRAINING) for model in models if isinstance(model, torch.nn.Module))
        return [patch for patch in found if patch is not None and patch.settings.caches_prefixes]

    def _plan(self, batches: list[Any], reorder: bool) -> None:
        patches = self._patches(self.trainer.model, getattr(self.trainer, "ref_model", None))
        self._accumulation = sharing.plan(batches, patches, reorder) if patches and len(batches) > 1 else None
        self._batches = batches

    def _balanced(self, batches: list[Any], items: object = None) -> list[Any]:
        moves = self._patches(self.trainer.model) and order.batches_may_change_rank(self.trainer, items)
        return ranks.balanced(batches, self.trainer.args.device) if moves else batches

    def fetched(self, batches: list[Any], items: object) -> list[Any]:
        """Takes a step's micro-batches, and the count that their losses are divided by. Returns those to train on."""
        self._end()
        self._left = len(batches)
        if not self.generates:
            batches = self._balanced(list(batches), items)
            self._plan(batches, order.batches_may_move(self.trainer))
        return batches

    def _verify(self, batches: list[Any]) -> None:
        models = self.trainer.model, getattr(self.trainer, "ref_model", None)
        patches = [patch_of(model, TRAINING) for model in models if isinstance(model, torch.nn.Module)]
        if batches and patches[0] is not None and patches[0].verifies:
            with swapped(vars(self), "_is_verifying", True):
                is_done = verifying.verify(self.trainer, list(filter(None, patches)), batches, self._train_on)
            patches[0].verifies = not is_done

    def _begin_turn(self) -> None:
        batches, self._batches = self._batches, []
        self._verify(batches)
        if self._accumulation is not None:
            self._turn.enter_context(sharing.turn(self._accumulation))

    def _train(self, stock: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._train_on = lambda batch: stock(model, batch, *args, **kwargs)
        if self._accumulation is not None and self._accumulation.is_over:
            self._accumulation = None
        with self._turn:
            if not self.generates:
                self._begin_turn()
            loss = self._train_on(inputs)
        self._left -= 1
        return loss

    def _prepare(self, stock: Callable[..., Any], batch: Any) -> Any:
        if self._is_verifying:
            return batch
        trainer, before = self.trainer, private.generation(self.trainer)[0]
        with all_swapped((vars(patch), "reads_prompts_once", True) for patch in self._patches(trainer.model)):
            inputs = stock(batch)
        batches, done = private.generation(trainer)
        if not batches or inputs is not batches[place := done % len(batches)]:  # as in evaluation
            return inputs
        compacts = (patch := patch_of(trainer.model, TRAINING)) is not None and patch.settings.compact is not False
        for part in groups.with_the_same_steps(trainer, len(batches), done - place) if batches is not before else ():
            if order.rows_may_move(trainer) and compacts:
                batches[part] = groups.regrouped(batches[part], getattr(trainer, "pad_to_multiple_of", None) or 1)
            batches[part] = self._balanced(batches[part])
            if order.batches_may_move(trainer) and self._patches(trainer.model):
                batches[part] = sharing.in_order(batches[part])
        if self._accumulation is None:
            passes = len(batches) * trainer.num_iterations
            self._plan(
                [batches[(done + i) % len(batches)] for i in range(min(self._left, passes - done % passes))], False
            )
        self._begin_turn()
        return batches[place]

    def _score(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The reference's and the old policy's passes over a whole generation."""
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if torch.is_grad_enabled() or not given.get("batch_size") or not (patches := self._patches(given.get("model"))):
            return stock(*args, **kwargs)
        parts = zip(*(given[name].split(given["batch_size"]) for name in ("input_ids", "attention_mask")), strict=True)
        accumulation = sharing.plan([{"input_ids": ids, "attention_mask": mask} for ids, mask in parts], patches, False)
        accumulation.advances_itself = True
        with swapped(vars(patches[0].sharing), "accumulation", accumulation if accumulation.plans else None):
            try:
                return stock(*args, **kwargs)
            finally:
                accumulation.close()
