"""Runs a step the stock way and ours, ahead of the step itself, and compares the gradients. Neither leaves a trace.

What rounding explains is measured too: the stock step runs once more, with the last bits of its embeddings changed.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from tqdm import tqdm

from centrifuge._hf.wrapper import Hook
from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._runtime.swapping import all_swapped, swapped
from centrifuge._training.dry_run import dry_run
from centrifuge._training.layers.noise import noise_settings
from centrifuge._training.packing.arguments import mapped, tensors_in
from centrifuge._training.trainers.limits import Comparison, Difference
from centrifuge._training.trainers.sketches import Sketch, sketching, summed_over_ranks

_MOST_DRAWS = 6  # of the noise before a run is stopped, as a token that changes its expert is rare

_BEGINS = "centrifuge: Checking the next step against one without Centrifuge. That takes about four steps' time."


class WrongGradient(RuntimeError):
    """Ours differs from the stock model's by more than rounding."""


class Runs(NamedTuple):
    """Each takes a step's micro-batches through the trainer's own step and callbacks."""

    stock: Callable[[], None]  # as the loader gave them
    warm_up: Callable[[], None]  # enough of ours for what happens once, such as probing and compiling
    ours: Callable[[], None]


class _Result(NamedTuple):
    sketch: Sketch
    seconds: float
    has_drawn: bool  # random numbers, on any rank
    has_filtered: bool


@contextmanager
def _idle_optimizers() -> Iterator[None]:
    """Any optimizer that steps meanwhile finds no parameters."""
    hidden: dict[torch.optim.Optimizer, list[Any]] = {}

    def hide(optimizer: torch.optim.Optimizer, *_: object) -> None:
        hidden.setdefault(optimizer, optimizer.param_groups)
        optimizer.param_groups = [group | {"params": []} for group in optimizer.param_groups]

    def show(optimizer: torch.optim.Optimizer, *_: object) -> None:
        optimizer.param_groups = hidden[optimizer]

    try:
        with register_optimizer_step_pre_hook(hide), register_optimizer_step_post_hook(show):
            yield
    finally:
        for optimizer in hidden:
            show(optimizer)


def _stateful(trainer: Any) -> list[object]:
    """The trainer and its callbacks, with the objects of their authors' own classes that they hold."""
    owners = [trainer, *trainer.callback_handler.callbacks]
    held = [x for owner in owners for x in vars(owner).values() if type(x).__module__ == type(owner).__module__]
    found = [*owners, *held, trainer.state, trainer.control, trainer.lr_scheduler]
    return [x for x in found if hasattr(x, "__dict__")]


@contextmanager
def _without_trace(trainer: Any, patches: list[Any]) -> Iterator[None]:
    """Leaves the run's state as it was. Noise is off, as a packed pass draws other numbers than the stock one."""
    modules = [module for patch in patches for module in patch.model.modules()]
    with ExitStack() as stack:
        stack.enter_context(dry_run(patches, _stateful(trainer)))
        stack.enter_context(all_swapped((*setting, 0.0) for setting in noise_settings(modules)))
        stack.enter_context(_idle_optimizers())
        accelerator = trainer.accelerator  # DeepSpeed would step in the backward
        stack.callback(setattr, accelerator, "sync_gradients", accelerator.sync_gradients)
        accelerator.sync_gradients = False
        yield


def _rounding_unit(x: Tensor) -> float:
    """Of the products that x goes into."""
    kind = x.device.type
    if torch.is_autocast_enabled(kind):
        return torch.finfo(torch.get_autocast_dtype(kind)).eps
    uses_tf32 = x.is_cuda and x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.finfo(torch.float16 if uses_tf32 else x.dtype).eps


def _change_last_bits(seed: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """Changes a layer's input as one more rounding would. Every later rounding then falls otherwise."""
    hidden = tensors_in((args, kwargs))[0]
    generator = torch.Generator(hidden.device).manual_seed(seed)
    change = (torch.rand(hidden.shape, generator=generator, device=hidden.device) - 0.5) * _rounding_unit(hidden)
    changed = hidden + (hidden.detach() * change).to(hidden.dtype)
    return mapped((args, kwargs), lambda x: changed if x is hidden else x)


def _on_any_rank(flag: bool, device: torch.device) -> bool:
    total = torch.tensor(float(flag), device=device)
    if has_other_ranks():
        torch.distributed.all_reduce(total)
    return bool(total)


def _run(trainer: Any, patches: list[Any], step: Callable[[], None]) -> _Result:
    device = trainer.args.device
    history = patches[0].history

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    with _without_trace(trainer, patches), swapped(vars(history), "has_filtered", False):
        with sketching(trainer.model) as sketch:
            random_state = RandomState.of(device)
            start = now()
            step()
            seconds = now() - start
        has_drawn = _on_any_rank(random_state.has_moved(), device)
        return _Result(summed_over_ranks(sketch), seconds, has_drawn, _on_any_rank(history.has_filtered, device))


def _run_stock(trainer: Any, patches: list[Any], runs: Runs, noise_seed: int | None = None) -> _Result:
    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        assert noise_seed is not None
        return _change_last_bits(noise_seed, args, kwargs)

    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch.bypassed())
            if noise_seed is not None:
                stack.enter_context(patch.layers[0].module.register_forward_pre_hook(Hook(hook), with_kwargs=True))
        return _run(trainer, patches, runs.stock)


def _excuse(patch: Any, stock: _Result, ours: _Result) -> str | None:
    """Why the gradients may differ beyond rounding."""
    if ours.has_filtered:
        return "because drop makes the gradient approximate"
    if patch.history.uses_fp8:
        return "because fp8 rounds differently when tokens are skipped"
    return "because the step draws random numbers that could not be turned off" if stock.has_drawn else None


def _report(trainer: Any, comparison: Comparison, stock: _Result, ours: _Result, excuse: str | None) -> None:
    excess = comparison.excess()
    step = trainer.state.global_step + 1
    norm = comparison.stock.norm
    meaning = "are the same, within rounding" if excess is None else f"differ {excuse or 'beyond rounding'}"
    if trainer.is_world_process_zero():
        tqdm.write(
            f"centrifuge: Step {step} was computed with Centrifuge and without. The gradients {meaning}.\n"
            f"centrifuge: They differ by {comparison.ours.norm / norm:.1e} of the gradient's norm. "
            f"Rounding alone moves it by {comparison.noise / norm:.1e}, and a few times that is normal.\n"
            f"centrifuge: Step {step}: {ours.seconds:.2f} s with Centrifuge, {stock.seconds:.2f} s without.",
            file=sys.stderr,
        )
    if excess is not None and excuse is None:
        raise WrongGradient(
            f"The gradient with Centrifuge is not the one without it. For {excess.where}, it differs by "
            f"{excess.times:.3g} times what rounding explains. No weight has changed. Train without Centrifuge, and "
            "please report this."
        )


def verify(trainer: Any, patches: list[Any], runs: Runs) -> bool:
    """False if stock's gradient is zero or has overflowed, so that a later step must tell. All ranks must call it."""
    if trainer.is_world_process_zero():
        tqdm.write(_BEGINS, sys.stderr)
    noisy = _run_stock(trainer, patches, runs, noise_seed=0)  # first, so that the timed run is warm
    stock = _run_stock(trainer, patches, runs)
    own = Difference.of({}, stock.sketch)
    noise = Difference.of(noisy.sketch, stock.sketch)
    if not (0 < own.norm < math.inf and math.isfinite(noise.norm)):
        return False
    _run(trainer, patches, runs.warm_up)
    ours = _run(trainer, patches, runs.ours)
    comparison = Comparison(own, Difference.of(ours.sketch, stock.sketch), [noise])
    excuse = _excuse(patches[0], stock, ours)
    for seed in range(1, _MOST_DRAWS):
        if excuse or comparison.is_clearly_right:
            break
        comparison.noises.append(Difference.of(_run_stock(trainer, patches, runs, seed).sketch, stock.sketch))
    _report(trainer, comparison, stock, ours, excuse)
    return True
