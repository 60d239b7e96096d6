"""`patch`, as a callback of transformers' `Trainer`."""

import inspect
from typing import Any

from torch import nn
from transformers import TrainerCallback

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.options import DROP
from centrifuge._training.patch import patch
from centrifuge._training.settings import DropSchedule, Select, Settings
from centrifuge._training.trainers.sampling import GroupByPrefix


class PatchCallback(TrainerCallback):
    """Patches the model that its `Trainer` trains, also one from `model_init`. It takes `patch`'s other arguments.

    With `group_by_prefix`, the trainer shuffles by `PrefixSampler`. With `verify`, the first step's gradient is also
    computed the stock way, and an exact run that differs beyond rounding stops. The run ends with a summary.
    """

    _grouping: GroupByPrefix | None = None
    _verify = False

    def __init__(
        self,
        drop: float | DropSchedule = DROP,
        select: Select | None = None,
        reference: nn.Module | None = None,
        *,
        group_by_prefix: bool = False,
        verify: bool = False,
        **options: Any,
    ) -> None:
        self._grouping = GroupByPrefix() if group_by_prefix else None
        self._verify = verify
        self._options: dict[str, Any] = {"drop": drop, "select": select, "reference": reference, **options}
        inspect.signature(patch).bind(None, **self._options)
        Settings.of(drop, select, reference, **{name: x for name, x in options.items() if name != "layers"})

    def on_init_end(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        patch(model, **self._options)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **parts: Any) -> None:
        if self._grouping:
            self._grouping.on_train_begin(args, state, control, **parts)
        found = patch_of(patch(model, **self._options), TRAINING)
        found.reports = True
        found.verifies = self._verify

    def on_epoch_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._grouping:
            self._grouping.on_epoch_begin(args, state)
