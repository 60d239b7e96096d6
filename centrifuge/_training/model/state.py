"""What a patched model holds, whichever library it comes from, and how it starts a pass."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge import pickles
from centrifuge._hf.wrapper import TRAINING, Hook, Wrapper
from centrifuge._runtime import private
from centrifuge._runtime.private import CALL, pytree
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.history import History
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.survey import LayerClasses, Surveyor
from centrifuge._training.layers.unit import Unit
from centrifuge._training.model.head import Latest
from centrifuge._training.model.recomputation import RecomputationCheck
from centrifuge._training.model.runner import Runner
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.request import Request
from centrifuge._training.settings import DropSchedule, Settings
from centrifuge._training.step import Batch, Step

# Joins the `Trainer` that is running this pass, if one is. Returns its optimizer steps so far and in all.
JoinTrainer = Callable[["Patch", Batch], tuple[int, int] | None]


def take_batch(kwargs: dict[str, Any]) -> Batch:
    return Batch(kwargs.pop("keep", None), kwargs.pop("reference_loss", None))


class _Signature(Wrapper):
    """Shows `reference_loss` in `forward`'s signature, or `Trainer` would remove that column."""

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.__wrapped__)
        extra = inspect.Parameter("reference_loss", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = {**signature.parameters, extra.name: extra}.values()
        return signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))


class _Backbone(Wrapper):
    """Stands in for the backbone's `forward`. Every pass starts here."""

    def __init__(self, module: nn.Module, patch: "Patch") -> None:
        super().__init__(module)
        self.patch = patch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and self.patch.acts(args, kwargs):
            return self._uncompiled(args, kwargs)
        if self.patch.latest.packer is not None:
            self.patch.latest.packer = None
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _uncompiled(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Under `torch.compile`, the packing is left out of the graph, and the compiler is handed to the layers."""
        compiler = private.set_compiler(None)
        try:
            if not torch.is_inference_mode_enabled():
                return self.patch.run(args, kwargs, compiler)
            with torch.inference_mode(False), torch.no_grad():  # the probe needs autograd
                args, kwargs = pytree.tree_map_only(Tensor, _outside_inference_mode, (args, kwargs))
                return self.patch.run(args, kwargs, compiler)
        finally:
            private.set_compiler(compiler)


def _outside_inference_mode(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x


class Patch:
    """Owns all wrappers. The `decoder` holds the layers: it is the backbone, or lies in it beside an image encoder."""

    reads_prompts_once = False  # while a trainer generates
    shares_without_gradient = False  # as a trainer's teacher or reward model does, with no padding skipped
    has_idle_rows = False  # the step that a trainer is running has enough rows that will get no gradient
    is_bypassed = False
    has_run = False
    verifies = False  # a trainer's next step is checked against stock's
    reports = False  # its run ends with a summary
    virtual_tokens = 0  # that PEFT has put before the next pass's own
    join_trainer: JoinTrainer

    def __init__(
        self,
        model: nn.Module,
        backbone: nn.Module,
        decoder: nn.Module,
        config: Any,
        settings: Settings,
        layer_classes: LayerClasses,
    ) -> None:
        self.model: Any = model
        self.decoder = decoder
        self.config = config
        self.settings = settings
        self.layer_classes = layer_classes
        self.latest = Latest()
        self.history = History()
        self.signature: _Signature | None = None
        self.backbone = _Backbone(backbone, self)
        surveyor = Surveyor(model, backbone, decoder, layer_classes, config)
        self.runner = Runner(model, self.backbone, surveyor, self.history)
        self.sharing = self.runner.sharing
        self.hooks = [model.register_forward_pre_hook(Hook(x)) for x in (parallelism.refuse_replica, self._outlast)]
        vars(model)[TRAINING] = self

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {x.name: getattr(self.settings, x.name) for x in dataclasses.fields(self.settings)}
        if self.settings.sequence_parallel is None:
            del settings["sequence_parallel"]
        if isinstance(self.settings.drop, DropSchedule):
            settings["drop"] = dict(vars(self.settings.drop))
        return pickles.record(self.model, "patch", settings | {"layers": self.layer_classes})

    def _outlast(self, *_: object) -> None:
        """Hooks stay where another library puts a module's `forward` back."""
        if not torch.compiler.is_compiling() and self.backbone.restore() and self.backbone.module is self.model:
            self.history.warn_once(
                "Centrifuge's wrapper was removed from this model by another library. This call computes every "
                "token. The wrapper is back for the next one, so you need do nothing."
            )

    @property
    def layers(self) -> list[Unit]:
        return self.runner.surveyor.refresh().layers

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and self.backbone.module.training and not self.is_bypassed

    def acts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call of the backbone is ours to run."""
        return self.trains or bool(self.settings.compact)

    def bypassed(self) -> ExitStack:
        """Makes the model the stock one, until the result is closed."""
        changes: list[tuple[dict[str, Any], str, Any]] = [
            (vars(self), "is_bypassed", True),
            (vars(self), "shares_without_gradient", False),
            (vars(self), "settings", Settings(0, "sample", "auto", compact=False)),
            (self.latest.shared, "step", None),
            (vars(self.latest.own), "step", None),
        ]
        return all_swapped(changes)

    def reading_prompts_once(self) -> ExitStack:
        """Around a trainer's generation. `generate` would else send every copy of an image through the tower first."""
        changes: list[tuple[dict[str, Any], str, Any]] = [(vars(self), "reads_prompts_once", True)]
        if self.sharing.placeholders:
            changes.append((vars(self.model), private.ENCODES_IMAGES_FIRST, lambda: False))
        return all_swapped(changes)

    def with_own_hooks(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `forward` with our hooks, for a caller that goes past the model's."""
        return forward(*args, **kwargs)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.sharing.obstacle = None
        self.runner.prober.forget()
        if not settings.check_recomputation:
            self.runner.recomputation = None
        elif self.runner.recomputation is None:
            self.runner.recomputation = RecomputationCheck(self.history)
        if settings.select == "excess_loss" and self.signature is None and self.config is not None:
            self.signature = _Signature(self.model)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        """Reads the backbone's arguments into a `Batch` and a `Request`, for `run_step`."""
        raise NotImplementedError

    def _new_step(self, batch: Batch) -> Step:
        virtual_tokens = vars(self).pop("virtual_tokens", 0)
        if not self.trains:  # its rows count towards no run
            return Step(self.settings, History(warnings=self.history.warnings), Batch(scored=batch.scored))
        progress = self.join_trainer(self, batch)
        may_skip_idle_rows = self.settings.compact is not False and self.settings.sequence_parallel is None
        batch.has_idle_rows = self.has_idle_rows and may_skip_idle_rows
        if not self.settings.filters and batch.keep is None:
            return Step(self.settings, self.history, batch)
        return FilteredStep(self.settings, self.history, batch, virtual_tokens, self.settings.next_drop(progress))

    def run_step(self, batch: Batch, request: Request, compiler: Any) -> Any:
        """Runs the backbone. The hidden states in its output may still be packed."""
        step = self._new_step(batch)
        parallelism.check_parameters(self.model, step.filters)
        parallelism.check_accelerator()
        output, self.latest.packer, step = self.runner.run(step, request, self.trains, compiler)
        self.has_run = True
        if not step.layout.shape and (tensors := tensors_in(output)):  # as after the stock model's pass
            step.enter(tensors[0])
        if self.trains:
            step.end_forward()
            self.latest.step = step
        return output

    def remove(self) -> None:
        found = [x for module in self.model.modules() for x in (vars(module).get("forward"), vars(module).get(CALL))]
        for each in (self.backbone, *self.runner.surveyor.structure.layers, self.signature, *found):
            if isinstance(each, Unit) or (isinstance(each, Wrapper) and each.attribute == TRAINING):
                each.remove()
        for hook in self.hooks:
            hook.remove()
        self.runner.recomputation = None
        del vars(self.model)[TRAINING]
