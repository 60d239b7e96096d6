"""A layer that cannot be replayed whole runs in parts: each largest module in it that treats tokens alone.

What lies between the parts, such as a convolution or a recurrence, runs on all rows under ordinary autograd.
"""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from centrifuge._hf.wrapper import Wrapper
from centrifuge._runtime import private
from centrifuge._runtime.private import children_of, modules_of, parameters_of, pytree
from centrifuge._runtime.sharding import splits_rows
from centrifuge._runtime.swapping import state_keeper
from centrifuge._training.hf.compacting import FAULTS, Compactor
from centrifuge._training.ops.packing import Packing
from centrifuge._training.replay import gates, guard
from centrifuge._training.replay.call import Arguments, Forward, tensors_in
from centrifuge._training.replay.segment import Segment
from centrifuge._training.replay.tape import ReplayError, refusals

# Runs a module's code as a layer's: with our attention, and with its side outputs returned.
Isolate = Callable[[Callable[..., Any]], Forward]


class NeedsParts(Exception):
    """Stops a call that has turned out not to be replayable whole."""


class _NotByToken(ValueError):
    pass


class _Tripwire:
    """Stands in for a store through which layers pass tensors on, such as shared keys and values."""

    def _trip(self, *_: object) -> NoReturn:
        raise NeedsParts

    __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = get = update = _trip


def without_stores(arguments: Arguments) -> Arguments:
    if not (places := [i for i, x in arguments.others.items() if x is not None and isinstance(x, MutableMapping)]):
        return arguments
    arguments = arguments._replace(others=arguments.others | dict.fromkeys(places, _Tripwire()))
    return arguments._replace(given=arguments.rebuilt(arguments.tensors))


@dataclass
class Between:
    """The call of a layer whose own code is running, outside its parts."""

    parts: "Parts"
    compactor: Compactor
    packing: Packing | None
    isolate: Isolate

    def run(self, segment: Segment, modules: list[nn.Module], code: Callable[..., Any], arguments: Arguments) -> Any:
        def outside(*args: Any, **kwargs: Any) -> Any:
            token = between.set(None)
            try:
                return code(*args, **kwargs)
            finally:
                between.reset(token)

        out, side = self.compactor.run_part(segment, modules, self.isolate(outside), arguments, self.packing)
        for key, values in side.items():
            if values:
                private.output_collector().get()[key].extend(values)
        return out

    def attend(self, attention: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Takes q, k, v and the mask."""

        def code(q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> Any:
            return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, **options)

        arguments = Arguments.of((*(x.transpose(1, 2) for x in args[:3]), args[3]), options)
        return self.run(self.parts.attention, [_NO_WEIGHTS], code, arguments)


between: ContextVar[Between | None] = ContextVar("centrifuge_between", default=None)
_NO_WEIGHTS = nn.Module()


def has_convolution(modules: list[nn.Module]) -> bool:
    return any(isinstance(module, nn.Conv1d) for module in modules)


def _has_matrix(module: nn.Module) -> bool:
    weights = (p for p in parameters_of(module).values() if p is not None)
    return not isinstance(module, nn.Conv1d | nn.Embedding) and any(p.dim() > 1 for p in weights)


def _attach(parent: nn.Module, name: str, is_layer: bool) -> None:
    """At each call, as PEFT and others replace modules."""
    for key, child in children_of(parent).items():
        if child is None:
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or has_convolution(inside := modules_of(child)):
            _attach(child, f"{name}.{key}", False)
        elif any(map(_has_matrix, inside)):
            if PART not in vars(child):
                vars(child)[PART] = _Part(child, f"{name}.{key}", is_layer)
            vars(child)[PART].restore()


PART = "_centrifuge_part"


class _Part(Wrapper):
    """Tries its module as one segment. If the guard refuses that, the modules inside it take its place."""

    def __init__(self, module: nn.Module, name: str, may_be_flat: bool) -> None:
        """Further in, an expert may get as many rows as there are tokens."""
        super().__init__(module)
        self.name, self.may_be_flat, self.has_run = name, may_be_flat, False
        self.segment: Segment | None = Segment(f"{name} ({type(module).__name__})", is_part=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and Parts.running and (now := between.get()):
            return self._run(now, Arguments.of(args, kwargs))
        return self.__wrapped__(*args, **kwargs)

    def _as_one(self, now: Between, segment: Segment, arguments: Arguments) -> Any:
        (batch, seq), tensors = now.compactor.layout.shape, arguments.tensors
        is_flat = [self.may_be_flat and x.dim() == 2 and len(x) == batch * seq for x in tensors]
        if not (tensors and (is_flat[0] or (tensors[0].dim() > 2 and tensors[0].shape[:2] == (batch, seq)))):
            raise _NotByToken("its input has no row for each token")
        if not is_flat[0]:
            return now.run(segment, modules_of(self.module), self.__wrapped__, without_stores(arguments))
        blank = arguments._replace(tensors=[], given=((), {}))

        def code(*rows: Tensor) -> Any:
            args, kwargs = blank.rebuilt(x.flatten(0, 1) if flat else x for x, flat in zip(rows, is_flat, strict=True))
            return self.__wrapped__(*args, **kwargs)

        rows = [x.unflatten(0, (batch, seq)) if flat else x for x, flat in zip(tensors, is_flat, strict=True)]
        return now.run(segment, modules_of(self.module), code, Arguments.of(rows, {}))

    @torch.compiler.disable
    def _run(self, now: Between, arguments: Arguments) -> Any:
        if (segment := self.segment) is not None:
            rewind = guard.random_rewinder(now.compactor.layout.device, not segment.is_checked)
            restore = state_keeper([] if segment.is_checked else modules_of(self.module))
            try:
                out, self.has_run = self._as_one(now, segment, arguments), True
                return out
            except torch.OutOfMemoryError:
                raise
            except (*FAULTS, NeedsParts) as error:
                rewind()
                restore()
                fault = error
        args, kwargs = arguments.given
        _attach(self.module, self.name, False)
        out = self.__wrapped__(*args, **kwargs)
        # So the fault was not the module's own. One that has run on the tokens may also be called on something else.
        if segment is not None and not (isinstance(fault, _NotByToken) and self.has_run):
            self.segment = None
            if not any(map(_has_matrix, modules_of(self.module)[1:])):
                now.compactor.say_failed("every row of a module", segment, fault)
        return out

    def remove(self) -> None:
        super().remove()
        vars(self.module).pop(PART, None)


class Parts:
    """Of one layer. It `mixes` if tokens meet in it by other means than our attention, which obeys the mask."""

    running = 0  # `torch.compile` can read this, and no context variable

    def __init__(self, name: str, mixes: bool) -> None:
        self.name, self.mixes = name, mixes
        self.attention = Segment(f"the attention of {name}", is_part=True)
        self._probed: set[tuple[bool, bool]] = set()

    def run(
        self,
        compactor: Compactor,
        modules: list[nn.Module],
        code: Callable[..., Any],
        isolate: Isolate,
        arguments: Arguments,
        recompute: bool,
        resuming: Callable[[], AbstractContextManager[Any]],
    ) -> tuple[Any, Any]:
        """`resuming` brings the forward pass's state back, for the backward."""
        step, (hidden, *others) = compactor.step, arguments.tensors
        with refusals(self.name):
            if splits_rows(hidden):
                raise ReplayError("its tokens are split across ranks, as in sequence parallelism; turn that off")
            if private.have_hooks(modules[1:]):
                guard.refuse_backward_hooks(modules[0])
            axis = compactor.batch_axis(hidden, certain=True)
            packing = compactor.enter_parts(
                arguments._replace(tensors=[gates.rows_first(hidden, axis), *others]), modules[0]
            )
            _attach(modules[0], self.name.partition(" ")[0], True)
            blank, forward = arguments._replace(tensors=[], given=((), {})), isolate(code)

            def call(packing: Packing | None, *tensors: Tensor) -> tuple[Any, Any]:
                args, kwargs = blank.rebuilt(tensors)
                token, Parts.running = between.set(Between(self, compactor, packing, isolate)), Parts.running + 1
                try:
                    with resuming():
                        return forward(*args, **kwargs)
                finally:
                    Parts.running -= 1
                    between.reset(token)

            size = step.layout.shape[0] > 1, step.layout.shape[1] > 15
            if self.mixes and size not in self._probed and not step.layout.looks_ahead:
                restore = state_keeper(modules)

                def probe(x: Tensor) -> Tensor:
                    try:
                        return tensors_in(call(None, x, *others))[0]
                    finally:
                        restore()

                guard.check_causal(probe, hidden, axis, step.layout)
                self._probed.add(size)
        tensors = gates.detached_where_dropped(hidden, axis, step, self.name), *others
        if recompute and torch.is_grad_enabled():
            result = checkpoint(call, packing, *tensors, use_reentrant=False)
        else:
            result = call(packing, *tensors)
        leaves, structure = pytree.tree_flatten(result)
        if places := [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]:
            own = sum(x.requires_grad for x in tensors_in(result[0]))
            hooked = private.have_hooks(modules[1:])  # a hook may put a loss on any row
            outputs = gates.Exit.apply(step, self.name, axis, own, hooked, *(leaves[i] for i in places))
            for i, x in zip(places, outputs, strict=True):
                leaves[i] = x
        compactor.leave_parts(gates.rows_first(tensors_in(leaves)[0], axis))
        return structure.unflatten(leaves)
