"""The LM head of a patched model, and the state that the model's pieces hand each other."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._hf.wrapper import Wrapper
from centrifuge._runtime import private
from centrifuge._runtime.private import modules_of
from centrifuge._training.filtering.graph import steps_behind
from centrifuge._training.filtering.head import run_head
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.model.deferred import DeferredLogits
from centrifuge._training.packing import logits
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.hooks import hooked_among
from centrifuge._training.packing.lazy import materialize
from centrifuge._training.packing.packer import Packer
from centrifuge._training.packing.rows import Packing
from centrifuge._training.step import Step


def _per_thread(name: str, default: object) -> Any:
    """`torch.compile` cannot read a thread's own value, so it gets the last that any thread set."""

    def get(self: "Latest") -> object:
        return self.shared.get(name, default) if torch.compiler.is_compiling() else getattr(self.own, name, default)

    @torch.compiler.disable
    def put(self: "Latest", value: object) -> None:
        self.shared[name] = vars(self.own)[name] = value

    return property(get, put)


class Latest:
    """A model's latest step, in this thread."""

    step: Step | None = _per_thread("step", None)
    packer: Packer | None = _per_thread("packer", None)  # of the latest pass of any kind, if it saved any rows
    is_scoring: bool = _per_thread("is_scoring", False)  # one of TRL's passes with no backward is on its way
    defer_logits: bool = _per_thread("defer_logits", False)  # the head's next call feeds the model's own loss

    def __init__(self) -> None:
        self.own = threading.local()
        self.shared: dict[str, Any] = {}

    def newest(self) -> Step | None:
        return self.step or self.shared.get("step")


class HeadWrapper(Wrapper):
    """Runs on the packed rows if its input is the backbone's output. A head treats rows alone."""

    def __init__(self, module: nn.Module, latest: Latest) -> None:
        super().__init__(module)
        self.latest = latest

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and self.module.training and self.latest.newest() is not None
        if self.active and (trains or self.latest.packer is not None):
            return self._run(trains, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable
    def _run(self, trains: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        defers = self.latest.defer_logits
        self.latest.defer_logits = False
        tensors = tensors_in((args, kwargs))
        if len(tensors) != 1 or len(args) != 1 or tensors[0].dim() != 3:
            return self.__wrapped__(*materialize(args), **materialize(kwargs))
        hidden = tensors[0]
        step = self.latest.newest() if trains else None
        if step and step.filters and hidden.requires_grad:  # a frozen backbone leaves no graph to find the step in
            steps = steps_behind(hidden)
            defers = defers and steps == {step}
            step = steps.pop() if len(steps) == 1 else None
        is_plain = isinstance(self.module, nn.Linear) and not kwargs and self._is_plain()
        learns = hidden.requires_grad or any(p.requires_grad for p in self.module.parameters())
        defers = bool(step and defers and learns and is_plain)
        # Deferred logits may be read on one rank alone, so under sequence parallelism they need all rows at hand.
        rows, packing = self._packed(hidden, may_be_a_slice=not defers)
        is_plain &= type(rows) in (Tensor, nn.Parameter)

        def project(x: Tensor) -> Tensor:
            if isinstance(step, FilteredStep):
                y = run_head(step, self.module, self.__wrapped__, x, kwargs)
            elif is_plain and logits.are_large(self.module, packing):
                return logits.expanded_linear(x, self.module, packing)
            else:
                y = self.__wrapped__(x, **kwargs)
            return packing.expand(y, checked=True) if packing.saves else y

        if defers and is_plain:
            assert isinstance(self.module, nn.Linear)
            return DeferredLogits.of(self.module, rows, packing, project)
        return project(rows)

    def _packed(self, hidden: Tensor, may_be_a_slice: bool) -> tuple[Tensor, Packing]:
        """The backbone's packed rows, if this is its output. Else the batch as it is."""
        packer = self.latest.packer
        is_ours = packer is not None and packer.knows(hidden) and hidden.shape[:2] == packer.packing.shape
        if packer is not None and is_ours and hooked_among(modules_of(self.module)[1:]) is None:
            packing = packer.sliced(packer.packing) if may_be_a_slice else packer.packing
            if packing.saves:
                return materialize(packer.rows_of(hidden, packing)), packing
        return materialize(hidden), Packing(tuple(hidden.shape[:2]), hidden.device)

    def _is_plain(self) -> bool:
        """Whether a call is `F.linear` and nothing else, so that the weight may be read directly."""
        head = self.module
        extras = private.has_own_forward_hooks(head), private.has_backward_hooks(head), private.children_of(head)
        bare = type(head).forward is nn.Linear.forward and self.previous is None and vars(head)["forward"] is self
        return bare and not any(extras) and all(type(x) in (Tensor, nn.Parameter) for x in head.parameters())
