"""What a patched model holds, whichever library it comes from, and how it starts a pass."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge import pickles
from centrifuge._hf.wrapper import TRAINING, Hook, Wrapper
from centrifuge._runtime import private
from centrifuge._runtime.private import CALL, children_of, modules_of, pytree
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._runtime.swapping import all_swapped, swapped
from centrifuge._training.filtering.choice import Batch
from centrifuge._training.filtering.replay.tape import refusals
from centrifuge._training.filtering.step import Step
from centrifuge._training.history import History
from centrifuge._training.model import stacks, units
from centrifuge._training.model.cached import CachedPass
from centrifuge._training.model.head import Latest
from centrifuge._training.model.recomputation import RecomputationCheck
from centrifuge._training.model.running import LayerInfo, Running
from centrifuge._training.model.sharing import Sharing
from centrifuge._training.model.units import Restart, Unit
from centrifuge._training.packing import hooks
from centrifuge._training.packing.arguments import NotRowWise, Unsupported, tensors_in
from centrifuge._training.packing.packer import Packer, Request
from centrifuge._training.packing.trials import random_rewinder
from centrifuge._training.provenance import first_unknown
from centrifuge._training.settings import NO_SECOND_OUTPUT, DropSchedule, Settings

Layers = type[nn.Module] | tuple[type[nn.Module], ...]
# Takes the `Trainer` of a step, and returns its optimizer steps so far and in all.
Join = Callable[[Any, "Patch", Batch], tuple[int, int]]


def _is_another_model(child: nn.Module, parent: nn.Module) -> bool:
    """Whether the child has a config of its own, as a vision tower inside a decoder has."""
    theirs, ours = (vars(module).get("config") for module in (child, parent))
    return theirs is not None and ours is not None and theirs is not ours and hasattr(parent, "embed_tokens")


def find_layers(module: nn.Module, classes: Layers, prefix: str = "") -> Iterator[tuple[str, list[nn.Module]]]:
    """Each layer, after the wrappers around it from a compiled one inwards."""
    for name, child in module.named_children():
        chain = [child]
        while not isinstance(chain[-1], classes) and stacks.is_wrapper(chain[-1]):
            chain += chain[-1].children()
        if isinstance(chain[-1], classes):
            yield f"{prefix}{name}", chain[next((i for i, x in enumerate(chain) if stacks.is_compiled(x)), -1) :]
        elif not _is_another_model(child, module):
            yield from find_layers(child, classes, f"{prefix}{name}.")


def _may_follow_layers(module: nn.Module) -> bool:
    return not children_of(module) and bool(private.parameters_of(module)) and not isinstance(module, nn.Embedding)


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
    def __init__(self, module: nn.Module, patch: "Patch") -> None:
        super().__init__(module)
        self.patch = patch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and self.patch.acts(args, kwargs):
            return self._uncompiled(args, kwargs)
        if self.patch.latest.packer is not None:
            self.patch.latest.packer = None
        if self.patch.reads_prompts_once and (output := self.patch.prefill(args, kwargs)) is not None:
            return output
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _uncompiled(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the pass. Under `torch.compile`, the packing is left out of the graph, and the compiler is handed to the
        layers.
        """
        compiler = private.set_compiler(None)
        try:
            if not torch.is_inference_mode_enabled():
                return self.patch.run(args, kwargs, compiler)
            with torch.inference_mode(False), torch.no_grad():  # the probe needs autograd
                args, kwargs = pytree.tree_map_only(
                    Tensor, lambda x: x.clone() if x.is_inference() else x, (args, kwargs)
                )
                return self.patch.run(args, kwargs, compiler)
        finally:
            private.set_compiler(compiler)


class Patch:
    """Owns all wrappers. That of the backbone's `forward` starts each pass."""

    inner: nn.Module | None = None  # the decoder, if the backbone also has encoders, as for images
    config: Any = None
    attends = True  # by our kernels
    reads_prompts_once = False  # while a trainer generates
    is_bypassed = False
    recomputation: RecomputationCheck | None = None
    verifies = reports = False  # whether a trainer's next step is checked, and whether its run ends with a summary
    join: Join

    def __init__(self, model: nn.Module, backbone: nn.Module, settings: Settings, layer_classes: Layers) -> None:
        self.model: Any = model
        self.backbone, self.settings, self.layer_classes = _Backbone(backbone, self), settings, layer_classes
        self.latest, self.history, self.sharing = Latest(), History(), Sharing(self)
        self.virtual_tokens, self.has_run = 0, False
        self.layers: dict[nn.Module, Unit] = {}
        self.signature: _Signature | None = None
        self.hooks = [model.register_forward_pre_hook(Hook(hook)) for hook in (stacks.refuse_replica, self._outlast)]
        vars(model)[TRAINING] = self
        self.attach()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {x.name: getattr(self.settings, x.name) for x in dataclasses.fields(self.settings)}
        if isinstance(self.settings.drop, DropSchedule):
            settings["drop"] = dict(vars(self.settings.drop))
        return pickles.record(
            self.model, "patch", settings | {"layers": self.layer_classes, "virtual_tokens": self.virtual_tokens}
        )

    def _outlast(self, *_: object) -> None:
        """Hooks stay where another library puts a module's `forward` back."""
        if not torch.compiler.is_compiling() and self.backbone.restore() and self.backbone.module is self.model:
            self.history.warn_once(
                "Centrifuge's wrapper was removed from this model by another library. It is back for the next call; "
                "this one computes every row."
            )

    @property
    def decoder(self) -> nn.Module:
        return self.inner or self.backbone.module

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and self.backbone.module.training and not self.is_bypassed

    @property
    def is_refused(self) -> bool:
        """Whether a layer leaves every exact pass to the stock model."""
        return any(unit.refusal for unit in self.layers.values())

    def acts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self.trains or bool(self.settings.compact)

    def bypassed(self) -> ExitStack:
        """Makes the model the stock one, until the result is closed."""
        changes = [
            (vars(self), "is_bypassed", True),
            (vars(self), "settings", Settings(0, "sample", "auto", compact=False)),
        ]
        changes += ((table, "step", None) for table in (self.latest.shared, vars(self.latest.own)))
        return all_swapped((*changes, *((vars(unit), "was_filtered", False) for unit in self.layers.values())))

    def with_own_hooks(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `forward` with our hooks, for a caller that goes past the model's."""
        return forward(*args, **kwargs)

    def mixes(self, layer: nn.Module) -> bool:
        """Whether tokens are known to meet in it by other means than our attention."""
        return units.has_convolution(modules_of(layer))

    def configure(self, settings: Settings) -> None:
        self.settings, self.sharing.obstacle = settings, None
        self.recomputation = (
            (self.recomputation or RecomputationCheck(self.history)) if settings.check_recomputation else None
        )
        if settings.select == "excess_loss" and self.signature is None and self.config is not None:
            self.signature = _Signature(self.model)

    def attach(self) -> None:
        """Runs each step, as PEFT and others replace modules after `patch`."""
        prefix = next(name for name, module in self.model.named_modules() if module is self.decoder)
        found = {
            chain[-1]: (name, chain)
            for name, chain in find_layers(self.decoder, self.layer_classes, prefix and f"{prefix}.")
        }
        for layer in [layer for layer, unit in self.layers.items() if unit.chain != found.get(layer, ("", []))[1]]:
            self.layers.pop(layer).remove()
        for layer, (name, chain) in found.items():
            self.layers[layer] = (self.layers.get(layer) or Unit(chain, name, "layer")).install()
        outside, layers = [self.decoder], {unit.chain[0] for unit in self.layers.values()}
        for module in outside:
            outside += (x for x in children_of(module).values() if x is not None and x not in layers)
        self.outside = {x: units.unit_of(x, "a module", "tail") if _may_follow_layers(x) else None for x in outside[1:]}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        raise NotImplementedError

    def prefill(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The backbone's output, if this call starts a generation and has been made on fewer rows."""

    def around(self, now: Running) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def _steps(self, batch: Batch) -> Callable[[], Step]:
        if not self.trains:
            history = History(warnings=self.history.warnings)
            return lambda: Step(self.settings, None, history, Batch(scored=batch.scored), 0)
        trainer, adapter = stacks.callers(self.model)
        progress = None if trainer is None else self.join(trainer, self, batch)
        virtual = self.virtual_tokens if adapter is None else stacks.virtual_tokens(adapter)
        drop = self.settings.next_drop(progress) if self.settings.filters or batch.keep is not None else None
        return lambda: Step(self.settings, drop, self.history, batch, virtual)

    def _survey(self, request: Request) -> dict[Unit, LayerInfo]:
        """Lists each layer's modules and hooks, and notes in `request` who else may see the batch."""
        surveys, is_read, is_hooked = {}, request.is_observed, False
        for unit in self.layers.values():
            modules = unit.survey(self.mixes)
            inside, own = hooks.hooked_among(modules[1:]), hooks.hooked_among(unit.chain)
            hook = None if inside is None else f"a hook on a {type(inside).__name__} in {unit.name} must see the batch"
            surveys[unit], is_hooked = (
                LayerInfo(modules, hook, own is not None or is_read),
                is_hooked or (inside, own) != (None, None),
            )
        request.is_observed |= is_hooked
        in_parts = (x for unit, survey in surveys.items() if unit.in_parts for x in survey.modules)
        request.has_unknown_code = first_unknown([self.model, self.decoder, *self.outside, *in_parts]) is not None
        for module, tail in self.outside.items() if private.have_hooks([*self.outside]) else ():
            request.makes_leaves |= any(map(hooks.makes_a_leaf, private.hooks_of(module)))
            if hooks.hooked_among([module]) is not None:
                is_hooked = True
                if tail is None or self.config is None:
                    request.obstacle = f"a hook on a {type(module).__name__} may give each copy a gradient of its own"
        request.reads_padding = is_hooked or ((request.reads_padding or is_read) and not self.settings.compact)
        return surveys

    def attempt(self, step: Step, request: Request, compiler: Any, cached: CachedPass | None) -> tuple[Any, Packer]:
        surveys, layout = self._survey(request), step.layout
        if not step.filters and (refusal := next((unit.refusal for unit in surveys if unit.refusal), None)):
            raise Unsupported(refusal)
        request.reads_padding |= any(unit.keeps_statistics for unit in surveys)
        if not (step.filters or self.settings.fused_head):
            around = stacks.checkpoints_among([*self.outside, *(x for unit in surveys for x in unit.chain)])
            step.saving_layers = 0 if around else sum(not vars(x).get("gradient_checkpointing") for x in self.layers)
        layout.mixes = any(unit.mixes for unit in surveys)
        gathers = has_other_ranks() and stacks.gathers_inside(modules_of(self.decoder))
        if gathers and layout.compact and any(unit.in_parts for unit in surveys):
            layout.compact = False
            self.history.warn_of_work("every row", "ZeRO-3 or FSDP1 gathers weights inside layers that run in parts")
        now = Running(step, Packer(layout, step.history, request), surveys, self.config, compiler)
        now.enabled.update(() if gathers else filter(None, self.outside.values()))  # not every rank would probe them
        now.gathers = gathers
        now.attends, now.cached = self.attends, cached
        with ExitStack() as stack:
            if step.filters:  # the replay does the recomputing, on the kept rows
                checkpoints = stacks.checkpoints_among(modules_of(self.decoder))
                stack.enter_context(stacks.without_checkpoints(checkpoints))
                now.recomputed = {m for checkpoint in checkpoints for m in checkpoint.modules()}
                for layer in (x for x in self.layers if getattr(x, "gradient_checkpointing", False) and x.training):
                    stack.enter_context(swapped(vars(layer), "gradient_checkpointing", False))
                    now.recomputed.add(layer)
                stack.enter_context(refusals(type(self.model).__name__))
            stack.callback(units.running.reset, units.running.set(now))
            stack.callback(vars(now).update, is_over=True, is_open=False)
            stack.enter_context(self.around(now))
            output = self.backbone.__wrapped__(*request.args, **request.kwargs)
            now.watch(output)
        if cached:
            cached.end(now)
        now.packer.end()
        return output, now.packer

    def _checking(self, step: Step, compiler: Any) -> AbstractContextManager[Any]:
        if self.recomputation is None or not self.trains:
            return nullcontext()
        if step.filters:
            raise NotImplementedError(NO_SECOND_OUTPUT)
        return self.recomputation.during_pass(self.decoder, self.layers.values(), compiler is not None)

    def stepping(self, batch: Batch, request: Callable[[], Request], stock: Callable[[], Any], compiler: Any) -> Any:
        """Runs the backbone. An exact pass that cannot be packed is left to `stock`."""
        self.attach()
        new_step = self._steps(batch)
        step, packer, call = new_step(), None, self.sharing.call()
        stacks.check_parameters(self.model, step.filters)
        stacks.check_accelerator()
        rewind = random_rewinder(next(self.model.parameters()).device, not self.has_run or call is not None)
        while packer is None:
            try:
                asked = request()
                with self._checking(step, compiler):
                    output, packer = self.attempt(step, asked, compiler, self.sharing.begin(call, asked))
            except Restart:
                rewind()
                step = new_step()
            except (Unsupported, NotRowWise) as reason:
                if step.filters:
                    raise
                rewind()
                self.history.warn_once(f"{reason} This pass is the stock model's, and computes every row.")
                with self._checking(step, None):
                    step, output = new_step(), stock()
                break
        self.sharing.end(call, output, is_compiled=compiler is not None)
        if tensors := tensors_in(output):
            step.enter(tensors[0])
        self.latest.packer, self.has_run = packer if packer and packer.packing.saves else None, True
        if step.history is self.history:
            self.latest.step = step.finished()
        return output

    def remove(self) -> None:
        found = [x for module in self.model.modules() for x in (vars(module).get("forward"), vars(module).get(CALL))]
        for each in (self.backbone, *self.layers.values(), self.signature, *found):
            if isinstance(each, Unit) or (isinstance(each, Wrapper) and each.attribute == TRAINING):
                each.remove()
        for hook in self.hooks:
            hook.remove()
        self.recomputation = None
        del vars(self.model)[TRAINING]
