"""`check_gradient`: what filtering costs and saves on one batch."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime.sharding import is_sharded
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.dry_run import dry_run
from centrifuge._training.options import TRIAL_DROP
from centrifuge._training.patch import patch
from centrifuge._training.settings import DropSchedule, Select

_ROUNDS = 2  # after one in which the layers are probed
_MARGIN = 1.1  # the rule of thumb is not finer than this


@dataclass(frozen=True)
class GradientCheck:
    """The filtered gradient against the exact one, and the seconds of a forward and backward pass with each."""

    drop: float
    cosine: float
    norm: float
    exact_seconds: float
    filtered_seconds: float

    @property
    def pays(self) -> bool:
        """Whether filtering is likely to pay, by a rule of thumb: a step's progress goes with the squared cosine."""
        return max(self.cosine, 0) ** 2 > _MARGIN * self.filtered_seconds / self.exact_seconds

    def __str__(self) -> str:
        return (
            f"drop={self.drop:g} is {'likely' if self.pays else 'NOT likely'} to pay. Compared with drop=0, a step "
            f"takes {self.filtered_seconds / self.exact_seconds:.2f} of the time ({self.filtered_seconds:.3g} s for "
            f"{self.exact_seconds:.3g} s) and makes about {max(self.cosine, 0) ** 2:.2f} of the progress. Its "
            f"gradient has a cosine of {self.cosine:.3f} with the exact one, and {self.norm:.2f} of its norm."
        )


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[Any]:
    """The model's patch, in training mode and without gradients. All is put back, and a new patch is removed."""
    with ExitStack() as stack:
        if (state := patch_of(model, TRAINING)) is None:
            state = patch_of(patch(model), TRAINING)
            stack.callback(state.remove)
        stack.enter_context(dry_run([state], others=[state.history, *model.modules()]))
        stack.enter_context(all_swapped((vars(module), "training", True) for module in model.modules()))
        for p in (p for p in model.parameters() if p.grad is not None):
            stack.callback(setattr, p, "grad", p.grad)
            p.grad = None
        stack.callback(model.zero_grad)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Centrifuge expects no gain")  # this is about to be measured
        yield state


def _own_loss(model: nn.Module, batch: Any) -> Tensor:
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise ValueError("batch must be the model's keywords, with labels. Or pass loss=lambda model, batch: ...")
    return model(**batch)["loss"]


def _products(filtered: list[Tensor | None], exact: list[Tensor | None]) -> list[float]:
    """Both squared norms, and the dot product."""

    def dot(xs: list[Tensor | None], ys: list[Tensor | None]) -> float:
        pairs = ((x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None)
        return sum(float((x.float() * y.float()).sum()) for x, y in pairs)

    return [dot(filtered, filtered), dot(exact, exact), dot(filtered, exact)]


def check_gradient(
    model: nn.Module,
    batch: Any,
    drop: float | None = None,
    select: Select | None = None,
    *,
    loss: Callable[[nn.Module, Any], Tensor] | None = None,
) -> GradientCheck:
    """Runs three exact and three filtered steps on the batch, and says whether `drop` is likely to pay.

    The weights, their gradients, the random generators and the patch are left as they were.

    Args:
        model: a model in one process, patched or not.
        batch: its keywords, with labels, on its device.
        drop, select: as for `patch`. By default those of the model's patch, or else 0.5 and "sample".
        loss: computes the loss from the model and the batch, in place of `model(**batch).loss`.
    """
    patch_of(model, TRAINING)
    if any(map(is_sharded, model.parameters())) or any(isinstance(m, DistributedDataParallel) for m in model.modules()):
        raise NotImplementedError("check_gradient runs in one process; call it before you wrap or shard the model.")
    if not (trained := [p for p in model.parameters() if p.requires_grad]):
        raise ValueError("No parameter of this model requires a gradient. Unfreeze those that you train.")
    gpus = {p.device for p in trained if p.is_cuda}

    def now() -> float:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    with _borrowed(model) as state, torch.enable_grad():
        drop = state.settings.drop or TRIAL_DROP if drop is None else drop
        if isinstance(drop, DropSchedule):
            raise TypeError("check_gradient tests one share, and not a DropSchedule; pass drop=0.5, say.")
        kept = (
            {}
            if select is None
            else {"select": select, "reference": state.settings.reference if select == "excess_loss" else None}
        )
        sides = (
            replace(state.settings, drop=0, select="sample", reference=None),
            replace(state.settings, drop=drop, has_drop=True, **kept),
        )
        whole = (
            {name: x for name, x in batch.items() if name != "keep"}
            if isinstance(batch, Mapping) and "keep" in batch
            else batch
        )
        seconds, cosines, norms = ([], []), [], []  # type: ignore[var-annotated]
        for _ in range(1 + _ROUNDS):
            gradients = []
            for side, (state.settings, inputs) in enumerate(zip(sides, (whole, batch), strict=True)):
                with torch.random.fork_rng(gpus, enabled=not side):  # both draw the same dropout
                    start = now()
                    (loss or _own_loss)(model, copy.copy(inputs)).backward()
                    seconds[side].append(now() - start)
                gradients.append([p.grad for p in trained])
                model.zero_grad()
            own, exact, both = _products(gradients[1], gradients[0])
            if not 0 < exact < math.inf:
                raise ValueError(f"The exact gradient's squared norm is {exact} on this batch; try another.")
            cosines.append(both / math.sqrt(own * exact) if own else 0.0)
            norms.append(math.sqrt(own / exact))
    return GradientCheck(float(drop), sum(cosines) / len(cosines), sum(norms) / len(norms), *map(min, seconds))
