"""Steps that must leave no trace, as those of `check_gradient` and `--verify`."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy
import torch

from centrifuge._runtime.rollback import Rollback
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.model.state import Patch


@contextmanager
def dry_run(patches: list[Patch], others: Iterable[object] = ()) -> Iterator[None]:
    """Puts back the random generators, the state of the models' modules and of the `others`, and the patches' own.

    Warnings that were given stay given, so that each comes once.
    """
    modules = [module for patch in patches for module in patch.model.modules()]
    gpus = {p.device for patch in patches for p in patch.model.parameters() if p.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(Rollback([*others, *modules]))
        for patch in patches:
            stack.callback(setattr, patch, "settings", patch.settings)
            stack.callback(setattr, patch.latest, "step", patch.latest.newest())
            for counters in (vars(patch.history), getattr(patch.settings.drop, "__dict__", {})):
                stack.enter_context(all_swapped((counters, name, x) for name, x in list(counters.items())))
        yield
