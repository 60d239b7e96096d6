"""Computes a step's gradient the stock way and ours, ahead of the step itself, and leaves no trace of either.

Each parameter's gradient is read by a hook, which passes zeros on. So whatever accumulates or reduces gradients sees a
few more micro-batches that add nothing. The hook keeps a random projection, and no copy.
"""

import copy
import math
import random
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.sharding import has_other_ranks, local
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.model import sharing
from centrifuge._training.packing.probe import random_state

_PROJECTIONS = 16
_NOISE = re.compile("drop|jitter|neftune_noise")  # in the name of a module's attribute
# The relative difference that rounding may make. A GPU may compute fp32 as TF32, and in 16 bits experts change places.
_ROUNDING = {"fp32": 1e-3, "fp32 on a GPU": 2e-2, "16 bits": 0.2}


class _Projections:
    """Random projections of each gradient, summed over the backward passes.

    Their norms are the gradients', in expectation.
    """

    def __init__(self, model: nn.Module, stack: ExitStack) -> None:
        self.sums: dict[str, Tensor] = {}
        self._hooked: dict[int, Tensor] = {}
        self._stack = stack
        self._hook(model, "")
        for name, module in model.named_modules():  # FSDP computes with other parameters than it holds at rest
            if isinstance(module, private.loaded("torch.distributed.fsdp", "FSDPModule")):
                stack.enter_context(module.register_forward_pre_hook(lambda x, _, name=name: self._hook(x, name)))

    def _hook(self, module: nn.Module, prefix: str) -> None:
        for name, p in module.named_parameters(prefix):
            if p.requires_grad and id(p) not in self._hooked:
                self._hooked[id(p)] = p
                self._stack.enter_context(p.register_hook(lambda gradient, name=name: self._add(name, gradient)))

    def _add(self, name: str, gradient: Tensor) -> Tensor:
        x = local(gradient).to_dense().float()
        if x.dim() > 1 and len(x := x.flatten(0, -2)) > _PROJECTIONS:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            signs = torch.randint(2, (_PROJECTIONS, len(x)), generator=generator) * 2 - 1
            with without_autocast(x.device):
                x = signs.to(x) @ x / _PROJECTIONS**0.5
        self.sums[name] = self.sums.get(name, 0) + x
        return torch.zeros_like(gradient)

    def take(self) -> dict[str, Tensor]:
        found, self.sums = self.sums, {}
        return found


@contextmanager
def _without_trace(trainer: Any, patches: list[Any]) -> Iterator[None]:
    """Leaves the run's state as it was, and turns noise off, as a packed pass draws other numbers than the
    stock one.
    """
    modules = [module for patch in patches for module in patch.model.modules()]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng({p.device for p in trainer.model.parameters() if p.is_cuda}))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        for buffer in (x for module in modules for x in module.buffers(False) if x.dim() < 2 and not x.is_meta):
            stack.callback(buffer.data.copy_, buffer.clone())  # running statistics
        noise = (
            (vars(module), name, 0.0)
            for module in modules
            for name, x in list(vars(module).items())
            if type(x) in (int, float)
            and x
            and (_NOISE.search(name) or (name == "p" and "Dropout" in type(module).__name__))
        )
        stack.enter_context(all_swapped(noise))
        counters = {name: x for name, x in vars(trainer).items() if type(x) in (int, float)}
        logs = {
            name: x
            for name, x in vars(trainer).items()
            if name == "state" or (isinstance(x, dict) and "metric" in name)
        }
        stack.enter_context(all_swapped((vars(trainer), *each) for each in (counters | copy.deepcopy(logs)).items()))
        for patch in patches:
            for owner in (patch.history, patch.settings.drop):
                stack.enter_context(
                    all_swapped((vars(owner), *x) for x in dict(getattr(owner, "__dict__", {})).items())
                )
        gradients = trainer.accelerator  # DeepSpeed would step in the backward
        stack.callback(setattr, gradients, "sync_gradients", gradients.sync_gradients)
        gradients.sync_gradients = False
        yield


def _precision(trainer: Any) -> str:
    dtypes = {p.dtype for p in trainer.model.parameters()}
    if trainer.args.bf16 or trainer.args.fp16 or not dtypes.isdisjoint((torch.bfloat16, torch.float16)):
        return "16 bits"
    return "fp32" if trainer.args.device.type == "cpu" else "fp32 on a GPU"


def _verdict(trainer: Any, difference: float, seconds: list[float], is_exact: bool, has_drawn: bool) -> None:
    bound = _ROUNDING[_precision(trainer)]
    meaning = "within rounding" if difference <= bound else "beyond rounding"
    if difference > bound and (has_drawn or not is_exact):
        meaning = "as it is filtered" if not is_exact else "as the model draws noise that could not be turned off"
    line = (
        f"centrifuge: the gradient of step {trainer.state.global_step + 1} differs from the stock model's by "
        f"{difference:.1e} of its norm, {meaning}. It took {seconds[1]:.3g} s, against {seconds[0]:.3g} s."
    )
    if trainer.is_world_process_zero():
        print(line, file=sys.stderr, flush=True)
    if not difference <= bound and is_exact and not has_drawn:
        raise RuntimeError(
            f"Centrifuge's gradient should be the stock model's, and differs by {difference:.1e} of its norm, where "
            f"rounding explains {bound:.0e}. No weight has changed. Train without Centrifuge, and please report this."
        )


def verify(trainer: Any, patches: list[Any], batches: list[Any], train_on: Callable[[Any], object]) -> bool:
    """False if stock's gradient is zero or has overflowed, so that a later step must tell. All ranks must call it."""
    device, seconds, sums = trainer.args.device, [], []
    if any(
        isinstance(x, private.loaded("torch.distributed.fsdp", "FullyShardedDataParallel"))
        for x in trainer.model.modules()
    ):
        raise NotImplementedError(
            "Centrifuge cannot verify under FSDP1, which hides the parameters; use fsdp_version 2."
        )

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def ours(batches: list[Any]) -> None:
        caching = [patch for patch in patches if patch.settings.caches_prefixes]
        accumulation = sharing.plan(batches, caching, False) if caching else None
        for batch in batches:
            with ExitStack() if accumulation is None else sharing.turn(accumulation):
                train_on(copy.copy(batch))

    def stock(batches: list[Any]) -> None:
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch.bypassed())
            for batch in batches:
                train_on(copy.copy(batch))

    with _without_trace(trainer, patches), ExitStack() as hooks:
        projections, before = _Projections(trainer.model, hooks), random_state(device)
        patches[0].history.has_filtered = False
        for way in (stock, ours):
            way(batches[:1])  # what runs once, such as compiling, is not timed
            projections.take()
            start = now()
            way(batches)
            seconds.append(now() - start)
            sums.append(projections.take())
            if way is stock:
                has_drawn = not all(map(torch.equal, before, random_state(device)))
        is_exact = not patches[0].history.has_filtered
    zero = torch.zeros(())
    gaps = [sums[1].get(name, zero) - sums[0].get(name, zero) for name in sums[0] | sums[1]]
    squares = [sum(float(x.square().sum()) for x in each) for each in (gaps, list(sums[0].values()))]
    totals = torch.tensor([*squares, float(has_drawn)], device=device)
    if has_other_ranks():
        torch.distributed.all_reduce(totals)
    gap, norm, draws = totals.tolist()
    if 0 < norm < math.inf:
        _verdict(trainer, math.sqrt(gap / norm), seconds, is_exact, bool(draws))
    return 0 < norm < math.inf
