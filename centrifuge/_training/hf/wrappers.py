"""What `patch` puts on a model's layers and head."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._hf.wrapper import Wrapper
from centrifuge._runtime import private
from centrifuge._runtime.private import backward_pass, modules_of
from centrifuge._runtime.swapping import swapped
from centrifuge._training.hf import stacks
from centrifuge._training.hf.attention import Running, running
from centrifuge._training.hf.compacting import Compactor
from centrifuge._training.hf.deferred import DeferredLogits
from centrifuge._training.hf.parts import Isolate, NeedsParts, Parts, without_stores
from centrifuge._training.replay.call import Arguments, Forward, tensors_in
from centrifuge._training.replay.guard import random_rewinder
from centrifuge._training.replay.segment import Segment
from centrifuge._training.selection.graph import steps_behind
from centrifuge._training.selection.step import Step

inside_segment: ContextVar[bool] = ContextVar("centrifuge_inside_segment", default=False)


def _per_thread(name: str, default: object) -> Any:
    """`torch.compile` cannot read a thread's own value, so it gets the last that any thread set."""

    def get(self: "Latest") -> object:
        return self.shared.get(name, default) if torch.compiler.is_compiling() else getattr(self.own, name, default)

    @torch.compiler.disable
    def put(self: "Latest", value: object) -> None:
        self.shared[name] = vars(self.own)[name] = value

    return property(get, put)


class Latest:
    """A model's latest step, in this thread. Copies start without one."""

    step: Step | None = _per_thread("step", None)
    compactor: Compactor | None = _per_thread("compactor", None)  # of the latest pass, with or without a backward
    is_scoring: bool = _per_thread("is_scoring", False)  # one of TRL's passes with no backward is on its way
    defer_logits: bool = _per_thread("defer_logits", False)  # the head's next call feeds the model's own loss

    def __init__(self) -> None:
        self.own, self.shared = threading.local(), dict[str, Any]()

    def newest(self) -> Step | None:
        return self.step or self.shared.get("step")

    def __reduce__(self) -> tuple[Any, ...]:
        return Latest, ()


class LayerWrapper(Wrapper):
    passes = 0  # with no gradient, that are running. `torch.compile` can read this, and no context variable

    parts: Parts | None = None  # None: it is replayed whole
    has_trained = False

    def __init__(self, module: nn.Module, name: str, mixes: bool) -> None:
        super().__init__(module)
        self.segment = Segment(f"{name} ({type(module).__name__})")
        self.parts = Parts(self.segment.name, True) if mixes else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and (torch.is_grad_enabled() or self.passes) and not inside_segment.get():
            return self.filtered(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable
    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        if (now := running.get()) is None:
            if backward_pass() != -1:
                raise NotImplementedError(
                    f"{self.segment.name} was run again by torch.utils.checkpoint, on all rows. Instead, call "
                    "model.activation_checkpointing_enable(), or wrap the layer in PyTorch's checkpoint_wrapper."
                )
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = stacks.on_device_of(self.module, (args, kwargs))
        around, collecting = now.around_layer, private.output_collector()
        collector = collecting.get() or {}
        side_keys = [key for key in collector if "hidden_states" not in key]

        modules = modules_of(self.module)
        checkpoints = stacks.checkpoints_among(modules)

        def isolate(code: Callable[..., Any]) -> Forward:
            def forward(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
                side: dict[str, list[Tensor]] = {key: [] for key in side_keys}
                outer, inside = collecting.set(side), inside_segment.set(True)
                try:
                    with (
                        around(),
                        swapped(vars(self.module), "gradient_checkpointing", False),
                        stacks.without_checkpoints(checkpoints),
                    ):
                        return code(*args, **kwargs), side
                finally:
                    inside_segment.reset(inside)
                    collecting.reset(outer)

            return forward

        recompute = not now.recomputed.isdisjoint(modules)
        inside = inside_segment.set(True)
        try:
            with stacks.offloading(self.module, now.step.history) if recompute else nullcontext():
                out, side = self._run(now, modules, isolate, Arguments.of(args, kwargs), recompute)
        finally:
            inside_segment.reset(inside)
        for key, values in side.items():
            collector[key].extend(values)
        return out

    def _run(
        self, now: Running, modules: list[nn.Module], isolate: Isolate, arguments: Arguments, recompute: bool
    ) -> tuple[Any, Any]:
        compactor, hidden = now.compactor, arguments.tensors[0]
        if self.parts is None and not compactor.batch_axis(hidden):
            rewind = random_rewinder(hidden.device, not self.has_trained)
            try:
                whole = isolate(self.__wrapped__)
                result = compactor.run(self.segment, modules, whole, without_stores(arguments), recompute)
                self.has_trained |= self.module.training
                return result
            except NeedsParts:
                rewind()
        self.parts = self.parts or Parts(self.segment.name, False)
        return self.parts.run(compactor, modules, self.__wrapped__, isolate, arguments, recompute, now.resumed)


class HeadWrapper(Wrapper):
    def __init__(self, module: nn.Module, latest: Latest) -> None:
        super().__init__(module)
        self.segment, self.latest = Segment(f"the LM head ({type(module).__name__})", is_head=True), latest

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and self.latest.compactor is not None and not torch.is_grad_enabled():
            return self._without_backward(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    @torch.compiler.disable
    def _without_backward(self, *args: Any, **kwargs: Any) -> Any:
        compactor, arguments = self.latest.compactor, Arguments.of(*stacks.on_device_of(self.module, (args, kwargs)))
        if compactor and not inside_segment.get() and (packed := compactor.for_head(arguments)):
            with torch.inference_mode(False), torch.no_grad():
                return self.segment.run(
                    modules_of(self.module), self._forward, arguments, compactor.step, False, packed
                )[0]
        return self.__wrapped__(*args, **kwargs)

    def applies(self) -> bool:
        return super().applies() and self.latest.newest() is not None and not inside_segment.get()

    def _forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        inside = inside_segment.set(True)
        try:
            return self.__wrapped__(*args, **kwargs), ()
        finally:
            inside_segment.reset(inside)

    @torch.compiler.disable
    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        # A frozen backbone leaves no graph to find the step in.
        steps = list(steps_behind(hidden)) if hidden.requires_grad else [self.latest.step]
        if len(steps) != 1 or hidden.dim() != 3:
            return self.__wrapped__(*args, **kwargs)
        (step,) = steps
        assert step is not None
        defer, self.latest.defer_logits = self.latest.defer_logits and step is self.latest.step, False
        trains = any(x.requires_grad for x in (hidden, *self.module.parameters()))
        if defer and trains and not kwargs and isinstance(self.module, nn.Linear) and self._is_plain(hidden):
            return DeferredLogits.of(self.module, hidden, lambda x: self._project(step, x))
        return self._project(step, *args, **kwargs)

    def _project(self, step: Step, /, *args: Any, **kwargs: Any) -> Any:
        arguments, compactor = Arguments.of(*stacks.on_device_of(self.module, (args, kwargs))), self.latest.compactor
        packed = compactor.for_head(arguments) if compactor and compactor.step is step else None
        return self.segment.run(modules_of(self.module), self._forward, arguments, step, False, packed)[0]

    def _is_plain(self, hidden: Tensor) -> bool:
        """Whether a call is `F.linear` and nothing else, so that the weight may be read directly."""
        head = self.module
        extras = private.has_own_forward_hooks(head), private.has_backward_hooks(head), private.children_of(head)
        bare = type(head).forward is nn.Linear.forward and self.previous is None and vars(head)["forward"] is self
        tensors = hidden, *head.parameters()
        return bare and not any(extras) and all(type(x) in (Tensor, nn.Parameter) for x in tensors)
