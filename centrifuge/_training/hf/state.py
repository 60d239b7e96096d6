"""What a patched model holds, whichever library it comes from."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._hf.wrapper import TRAINING, Wrapper
from centrifuge._runtime.private import modules_of, pytree
from centrifuge._runtime.swapping import swapped
from centrifuge._training.hf import stacks, trainers
from centrifuge._training.hf.attention import Running
from centrifuge._training.hf.compacting import Compactor
from centrifuge._training.hf.parts import PART, has_convolution
from centrifuge._training.hf.wrappers import Latest, LayerWrapper
from centrifuge._training.replay.tape import refusals
from centrifuge._training.selection.audit import History
from centrifuge._training.selection.choice import Batch
from centrifuge._training.selection.settings import Settings
from centrifuge._training.selection.step import Step

Layers = type[nn.Module] | tuple[type[nn.Module], ...]


def _is_another_model(child: nn.Module, parent: nn.Module) -> bool:
    """Such as a vision tower inside a decoder."""
    theirs, ours = (vars(module).get("config") for module in (child, parent))
    return theirs is not None and ours is not None and theirs is not ours and hasattr(parent, "embed_tokens")


def find_layers(module: nn.Module, classes: Layers, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, classes):
            yield f"{prefix}{name}", child
        elif not _is_another_model(child, module):
            yield from find_layers(child, classes, f"{prefix}{name}.")


def take_batch(kwargs: dict[str, Any]) -> Batch:
    return Batch(kwargs.pop("keep", None), kwargs.pop("reference_loss", None))


class _Signature(Wrapper):
    """Shows `reference_loss` in `forward`'s signature, or `Trainer` would remove that column."""

    def applies(self) -> bool:
        return False

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.__wrapped__)
        extra = inspect.Parameter("reference_loss", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = {**signature.parameters, extra.name: extra}.values()
        return signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))


class Patch(Wrapper):
    """The backbone's `forward`, which starts each step, and the owner of all other wrappers."""

    inner: nn.Module | None = None  # the decoder, if the backbone also has encoders, as for images

    def __init__(self, model: nn.Module, backbone: nn.Module, settings: Settings, layer_classes: Layers) -> None:
        super().__init__(backbone)
        self.model: Any = model
        self.settings, self.layer_classes = settings, layer_classes
        self.latest, self.history = Latest(), History()
        self.virtual_tokens = 0
        self.layers: dict[nn.Module, LayerWrapper] = {}
        self.signature: _Signature | None = None
        self.hooks = [model.register_forward_pre_hook(hook) for hook in (stacks.refuse_replica, self._outlast)]
        vars(model)[TRAINING] = self
        self.attach()

    def _outlast(self, *_: object) -> None:
        """Hooks stay where another library puts a module's `forward` back."""
        if not torch.compiler.is_compiling() and self.restore() and self.module is self.model:
            self.history.warn_once(
                "Centrifuge's wrapper was removed from this model by another library. It is back for the next call; "
                "this one computes every row."
            )

    @property
    def decoder(self) -> nn.Module:
        return self.inner or self.module

    def mixes(self, layer: nn.Module) -> bool:
        """Whether tokens meet in it by other means than our attention."""
        return has_convolution(modules_of(layer))

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        if settings.select == "excess_loss" and self.signature is None:
            self.signature = _Signature(self.model)

    def attach(self) -> None:
        """Runs each step, as PEFT and others replace modules after `patch`."""
        prefix = next(name for name, module in self.model.named_modules() if module is self.decoder)
        found = {layer: name for name, layer in find_layers(self.decoder, self.layer_classes, prefix and f"{prefix}.")}
        for layer in self.layers.keys() - found:
            self.layers.pop(layer).remove()
        for layer, name in found.items():
            if layer in self.layers:
                self.layers[layer].restore()
            else:
                self.layers[layer] = LayerWrapper(layer, name, self.mixes(layer))

    def around_layer(self) -> AbstractContextManager[Any]:
        """Makes a layer's attention ours, in the dense pass and in the replay."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and torch.is_grad_enabled() and self.applies():
            return self.filtered(*args, **kwargs)
        if self.active and (self.settings.compact or self.latest.is_scoring) and self.can_compact(args, kwargs):
            return self._outside_training(*args, **kwargs)
        if self.latest.compactor is not None:
            self.latest.compactor = None
        return self.__wrapped__(*args, **kwargs)

    def can_compact(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A pass in eval mode, or with no gradient."""
        return True

    @torch.compiler.disable
    def _outside_training(self, *args: Any, **kwargs: Any) -> Any:
        enabled, LayerWrapper.passes = torch.is_grad_enabled(), LayerWrapper.passes + 1
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(enabled):  # the guard needs autograd
                args, kwargs = pytree.tree_map_only(
                    Tensor, lambda x: x.clone() if x.is_inference() else x, (args, kwargs)
                )
                return self.filtered(*args, **kwargs)
        finally:
            LayerWrapper.passes -= 1

    def _new_step(self, batch: Batch) -> Step:
        if not (torch.is_grad_enabled() and self.applies()):
            return Step(self.settings, 0, History(warnings=self.history.warnings), Batch(scored=batch.scored), 0)
        trainer, adapter = stacks.callers(self.model)
        progress = None if trainer is None else trainers.join(trainer, self.history, batch, self.settings)
        virtual = self.virtual_tokens if adapter is None else stacks.virtual_tokens(adapter)
        return Step(self.settings, self.settings.next_drop(progress), self.history, batch, virtual)

    def _has_frozen_encoder(self) -> bool:
        if self.inner is None:
            return False
        own = set(self.inner.parameters())
        return not any(p.requires_grad for p in self.module.parameters() if p not in own)

    @contextmanager
    def stepping(self, batch: Batch, given: tuple[Any, dict[str, Any]], config: Any = None) -> Iterator[Running]:
        """`given` is the backbone's arguments."""
        self.attach()
        stacks.check_parameters(self.model)
        stacks.check_accelerator()
        step = self._new_step(batch)
        step.layout.mixes = any([wrapper.parts and wrapper.parts.mixes for wrapper in self.layers.values()])
        whole = (wrapper.segment for wrapper in self.layers.values() if wrapper.parts is None)
        compactor = Compactor(step, given, whole, self._has_frozen_encoder())
        with ExitStack() as stack:
            # The replay does the recomputing, on the kept rows.
            checkpoints = stacks.checkpoints_among(modules_of(self.decoder))
            stack.enter_context(stacks.without_checkpoints(checkpoints))
            recomputed = {m for checkpoint in checkpoints for m in checkpoint.modules()}
            for layer in self.layers:
                if getattr(layer, "gradient_checkpointing", False) and layer.training:
                    stack.enter_context(swapped(vars(layer), "gradient_checkpointing", False))
                    recomputed.add(layer)
            now = Running(step, set(given[1] if config else ()), recomputed, self.around_layer, compactor)
            stack.enter_context(now.resumed())
            stack.enter_context(refusals(type(self.model).__name__))
            yield now
        self.latest.compactor = compactor if step.layout.packing else None
        if step.history is self.history:
            self.latest.step = step

    def remove(self) -> None:
        super().remove()
        copies = [w for m in self.model.modules() for w in (vars(m).get("forward"), vars(m).get(PART))]
        copies = [w for w in copies if isinstance(w, Wrapper)]
        for wrapper in {*self.layers.values(), *copies, *filter(None, [self.signature])}:
            wrapper.remove()
        for hook in self.hooks:
            hook.remove()
        del vars(self.model)[TRAINING]
