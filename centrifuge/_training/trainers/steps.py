"""Plans each of a trainer's optimizer steps, and takes its micro-batches through the plan."""

import copy
import functools
import inspect
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime import active_trainer, private
from centrifuge._runtime.swapping import all_swapped, swapped
from centrifuge._training.history import PREFIX_AGAIN
from centrifuge._training.model import order
from centrifuge._training.prefixes import planning, ranks
from centrifuge._training.prefixes.accumulation import Accumulation
from centrifuge._training.prefixes.plan import LEAST_GAIN
from centrifuge._training.trainers import groups, idle_rows, on_policy, others, safety, verifying
from centrifuge._training.trainers.safety import Obstacles

_IN_PLACE = "leaves the samples in their micro-batches and their order, and so computes some prefixes again"


@dataclass(frozen=True)
class _Watched:
    """What a trainer that we have not read did with the gradients, in a step with nothing held back."""

    used_them: bool


class Steps:
    """Wraps the trainer's methods until `remove`. GRPO and RLOO have no micro-batches before they generate."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.generates = on_policy.trains_on_generations(trainer)
        self._patch = patch_of(trainer.model, TRAINING)
        self._code = safety.read_code(trainer)
        self._watched: _Watched | None = None
        self._accumulation: Accumulation | None = None
        self._fetched: list[Any] = []  # this step's micro-batches as the loader gave them, until its first turn
        self._items: object = None  # what their losses are divided by
        self._left = 0  # micro-batches of this step
        self._queue = deque[Any]()  # the planned ones that are still to run
        self._has_moved = False  # so they take the place of the trainer's own
        self._kept_in_place: str | None = None  # why, if moving them would have paid
        self._turn = ExitStack()  # ends the one that runs
        self._train_on: Callable[[Any], Any] = lambda _: None
        self._has_idle_rows = False
        self._is_verifying = False
        self._old_policy = on_policy.OldPolicy(trainer, self._patch.config)
        wrappers: dict[str, Callable[..., Any]] = {"training_step": self._train}
        if self.generates:
            wrappers[private.TRL_PREPARE] = self._prepare
        if self.generates and hasattr(trainer, private.TRL_SCORE):
            wrappers[private.TRL_SCORE] = self._score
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
        self._queue.clear()

    def _patches(self, *models: Any) -> list[Any]:
        """By default, those of the model, its reference and its teachers."""
        models = models or tuple(others.on_the_micro_batches(self.trainer))
        found = (patch_of(model, TRAINING) for model in models if isinstance(model, torch.nn.Module))
        return [patch for patch in found if patch is not None]

    def _caching(self, *models: Any) -> list[Any]:
        return [patch for patch in self._patches(*models) if patch.settings.caches_prefixes]

    def fetched(self, batches: list[Any], items: object) -> None:
        """Takes a step's micro-batches, and the count that their losses are divided by."""
        self._end()
        self._left = len(batches)
        self._items = items
        self._fetched = [] if self.generates else list(batches)

    # Planning.

    def _regrouped(self, batches: list[Any]) -> list[Any]:
        if not self.generates or self._patch.settings.compact is False:
            return batches
        return groups.regrouped(batches, getattr(self.trainer, "pad_to_multiple_of", None) or 1)

    def _arranged(self, batches: list[Any], obstacles: Obstacles) -> list[Any]:
        """The micro-batches after every move that is safe. All ranks must call it."""
        trainer = self.trainer
        if not obstacles.regrouping:
            batches = self._regrouped(batches)
        if not self._patch.settings.caches_prefixes:
            return batches
        has_own_batches = trainer.get_tp_size() == 1 and self._patch.settings.sequence_parallel is None
        if trainer.args.world_size > 1 and has_own_batches:
            batches = ranks.balanced(batches, trainer.args.device, may_move=not obstacles.exchanging)
        return batches if obstacles.reordering else planning.in_order(batches, self._patch.sharing)

    def _why_kept_in_place(self, batches: list[Any], obstacles: Obstacles) -> str | None:
        """The obstacle to a move that would have paid."""
        reason = obstacles.regrouping if self.generates else obstacles.reordering
        if not reason or not self._patch.settings.caches_prefixes or _IN_PLACE in self._patch.history.warnings:
            return None
        sharing = self._patch.sharing
        fewest = planning.rows_to_compute(planning.in_order(self._regrouped(batches), sharing), sharing)
        return reason if fewest < (1 - LEAST_GAIN) * planning.rows_to_compute(batches, sharing) else None

    @property
    def _must_watch(self) -> bool:
        return self._code.may_touch_gradients is not None and self._watched is None

    def _plan(self, batches: list[Any], obstacles: Obstacles) -> Accumulation | None:
        if len(batches) < 2 or not (patches := self._caching()):
            return None
        obstacle = obstacles.holding
        if self._watched is not None and self._watched.used_them:
            obstacle = obstacle or (
                f"{self._code.may_touch_gradients} uses the gradient or the weights between micro-batches. Move that "
                "work to a callback's on_pre_optimizer_step"
            )
        accumulation = planning.plan(batches, [patch.sharing for patch in patches], obstacle)
        if self._must_watch and accumulation.holds_gradient:
            accumulation.holds_gradient = False
            accumulation.only_watches = True
        return accumulation

    def _learn_from(self, accumulation: Accumulation | None) -> None:
        """After a step's last micro-batch."""
        if accumulation is not None and accumulation.only_watches and accumulation.plans:
            self._watched = _Watched(accumulation.saw_use)

    def _has_enough_idle_rows(self, batches: list[Any]) -> bool:
        """Only under TRL's own loss, as a filtered backward refuses some others."""
        is_trls = self._code.may_depend_on_order is None and not getattr(self.trainer, "use_liger_kernel", False)
        share = idle_rows.share_in_trl(self.trainer, batches) if is_trls else 0
        return idle_rows.is_enough(share, self.trainer.model, self.trainer.args.device)

    def _begin_step(self, given: list[Any]) -> None:
        """Callbacks have begun the step by now, and may have added hooks."""
        obstacles = Obstacles(None, None, None, None)
        if self.generates or len(given) > 1:
            obstacles = safety.obstacles(self.trainer, self._code, given, self._items)
        arranged = self._arranged(given, obstacles) if len(given) > 1 else given
        self._has_idle_rows = self.generates and self._has_enough_idle_rows(arranged)
        self._old_policy.begin_step(is_safe=not obstacles.reordering)
        if self._patch.verifies:
            self._verify(given, arranged, obstacles)
        self._queue = deque(arranged)
        self._has_moved = arranged is not given
        self._accumulation = self._plan(arranged, obstacles)
        self._kept_in_place = self._why_kept_in_place(arranged, obstacles)

    def _end_step(self) -> None:
        """Says why less was saved, unless a warning has given the cause already."""
        accumulation = self._accumulation
        history = self._patch.history
        self._learn_from(accumulation)
        if accumulation is not None and accumulation.only_watches and accumulation.plans:
            history.note(
                "Centrifuge shared nothing across the micro-batches of one step, to see whether "
                f"{self._code.may_touch_gradients} uses the gradient or the weights between micro-batches. That "
                "happens once."
            )
        elif self._kept_in_place and not (history.has_warned_of(PREFIX_AGAIN) or order.is_left_to_stock(self._patch)):
            history.warn_of_work(_IN_PLACE, self._kept_in_place, _IN_PLACE)
        self._accumulation = None

    # Verifying.

    def _rehearse(self, batches: list[Any], accumulation: Accumulation | None) -> None:
        """Runs micro-batches as the trainer's loop does, up to the optimizer."""
        trainer = self.trainer
        for turn, batch in enumerate(batches):
            if turn:
                trainer.callback_handler.on_substep_end(trainer.args, trainer.state, trainer.control)
            with nullcontext() if accumulation is None else planning.turn(accumulation):
                self._train_on(copy.copy(batch))
        self._learn_from(accumulation)

    def _verify(self, given: list[Any], arranged: list[Any], obstacles: Obstacles) -> None:
        """Our side runs as the steps after a watched one will."""

        def warm_up() -> None:
            batches = arranged if self._must_watch else arranged[:1]
            self._rehearse(batches, self._plan(batches, obstacles))

        runs = verifying.Runs(
            stock=lambda: self._rehearse(given, None),
            warm_up=warm_up,
            ours=lambda: self._rehearse(arranged, self._plan(arranged, obstacles)),
        )
        with swapped(vars(self), "_is_verifying", True), swapped(vars(self), "_watched", self._watched):
            self._patch.verifies = not verifying.verify(self.trainer, self._patches(), runs)

    # The trainer's methods.

    def _next_turn(self, inputs: Any) -> Any:
        """Begins the next micro-batch's turn, and returns that micro-batch."""
        if not self._queue:
            return inputs
        planned = self._queue.popleft()
        if not self._queue:
            self._turn.callback(self._end_step)
        if self._accumulation is not None:
            self._turn.enter_context(planning.turn(self._accumulation))
        return planned if self._has_moved else inputs

    def _train(self, stock: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def train_on(batch: Any) -> Any:
            # A subclass may call neither of the methods that note the trainer.
            with active_trainer.running(self.trainer), swapped(vars(self._patch), "has_idle_rows", False):
                return stock(model, batch, *args, **kwargs)

        self._train_on = train_on
        if self._fetched:
            given = self._fetched
            self._fetched = []
            self._begin_step(given)
        with self._turn:
            loss = self._train_on(inputs if self.generates else self._next_turn(inputs))
        self._left -= 1
        return loss

    def _prepare(self, stock: Callable[..., Any], batch: Any) -> Any:
        if self._is_verifying:
            self._patch.has_idle_rows = self._has_idle_rows
            return self._old_policy.trains_on(batch)
        trainer = self.trainer
        before = private.generation(self.trainer)[0]
        generation_config = getattr(trainer, "generation_config", None)  # it has none with vLLM
        reads_once = self._patch.settings.caches_prefixes and not getattr(generation_config, "prefill_chunk_size", None)
        with self._patch.reading_prompts_once() if reads_once else nullcontext():
            inputs = stock(batch)
        batches, done = private.generation(trainer)
        if not batches or inputs is not batches[done % len(batches)]:  # as in evaluation
            return inputs
        if batches is not before:
            self._old_policy.has_generated()
        if not self._queue:
            passes = len(batches) * getattr(trainer, "num_iterations", 1)
            count = max(min(self._left, passes - done % passes), 1)  # in this step, from this generation
            self._begin_step([batches[(done + i) % len(batches)] for i in range(count)])
        self._patch.has_idle_rows = self._has_idle_rows
        return self._old_policy.trains_on(self._next_turn(inputs))

    def _score(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The policy's pass over a micro-batch; or the reference's or the old policy's over a whole generation."""
        if torch.is_grad_enabled():
            result = stock(*args, **kwargs)
            self._old_policy.has_scored(result[0])
            return result
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if not given.get("batch_size") or not (patches := self._caching(given.get("model"))):
            return stock(*args, **kwargs)
        size = given["batch_size"]
        names = [name for name in ("input_ids", "attention_mask", "images") if given.get(name) is not None]
        starts = range(0, len(given["input_ids"]), size)
        batches = [{name: given[name][start : start + size] for name in names} for start in starts]
        accumulation = planning.plan(batches, [patch.sharing for patch in patches], trains=False)
        accumulation.advances_itself = True
        with swapped(vars(patches[0].sharing), "accumulation", accumulation if accumulation.plans else None):
            try:
                return stock(*args, **kwargs)
            finally:
                accumulation.close()
