"""Wraps a strategy, so that each of its calls gets a backward on the kept rows."""

from contextlib import ExitStack, nullcontext
from typing import Any

from torch import nn

from centrifuge._training.filtering.head import PlainHeadAndLoss
from centrifuge._training.filtering.on_batch import GatedLayer
from centrifuge._training.filtering.recording import TapedMask, offloading, published, repeatable
from centrifuge._training.filtering.replay.node import Role
from centrifuge._training.filtering.replay.segment import ToRecord, segment_of
from centrifuge._training.filtering.replay.tape import refusals
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.layers import checkpoints, parallelism
from centrifuge._training.layers.attention import Route
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.packing.request import Request
from centrifuge._training.strategies.context import Call
from centrifuge._training.strategies.packed_calls import PackedCall
from centrifuge._training.strategies.strategy import Prepared, Strategy, Wrapping


class Filtered(Wrapping):
    def __init__(self, inner: Strategy, step: FilteredStep) -> None:
        super().__init__(inner)
        self.step = step
        self._checkpointed: set[nn.Module] = set()  # the replay recomputes these, in the place of their checkpoints
        self._layer: Unit | None = None  # that is running

    def forward(self, backbone: Code, request: Request) -> Any:
        structure = self.context.survey.structure
        flagged = [x.module for x in structure.layers if checkpoints.has_flag(x.module) and x.module.training]
        self._checkpointed = {*flagged, *(module for wrapper in structure.checkpoints for module in wrapper.modules())}
        with ExitStack() as stack:
            stack.enter_context(checkpoints.turned_off(flagged, structure.checkpoints))
            stack.enter_context(refusals(structure.name))
            if self.context.facts.route is Route.SDPA:
                stack.enter_context(PlainHeadAndLoss(self.step, is_in_layer=lambda: self._layer is not None))
            return self.inner.forward(backbone, request)

    def prepare(self, call: Call) -> Prepared | None:
        if self.context.forward_finished and call.unit in self.context.layers:
            raise NotImplementedError(
                f"{call.unit.name} was run again by torch.utils.checkpoint, which filtering cannot follow. Call "
                "model.activation_checkpointing_enable(), or wrap the layer in PyTorch's checkpoint_wrapper."
            )
        return self.inner.prepare(call)

    def run(self, prepared: Prepared) -> Any:
        unit = prepared.call.unit
        if unit in self.context.layers:
            return self._run_layer(prepared)
        if unit in self.context.survey.structure.final_norms:  # which cost little
            return self.inner.run(prepared)
        assert isinstance(prepared, PackedCall)
        return self._record(prepared, Role.PART, recomputes=False)

    def _run_layer(self, prepared: Prepared) -> Any:
        call = prepared.call
        recomputes = not self._checkpointed.isdisjoint(call.unit.modules)
        self._layer = call.unit
        try:
            with refusals(call.unit.name):
                if isinstance(prepared, PackedCall):
                    return self._record(prepared, Role.LAYER, recomputes)
                gated = GatedLayer(self.context, self.step, call, recomputes)
                return _inside_hooks(call, gated)(*call.arguments[0], **call.arguments[1])
        finally:
            self._layer = None

    def _record(self, packed: PackedCall, role: Role, recomputes: bool) -> Any:
        context = self.context
        unit = packed.call.unit
        behaviour = context.facts.packable[unit].behaviour
        code, args, kwargs = context.binder.bind(
            packed.call.forward, packed.arguments, lambda mask, spans: TapedMask(packed.make_mask(mask, spans))
        )
        forward = repeatable(context, unit, code)
        rows = packed.arguments.packing

        def record(*args: Any, **kwargs: Any) -> Any:
            arguments = parallelism.on_device_of(unit.module, (args, kwargs))
            call = ToRecord(unit.modules, forward, arguments, rows, behaviour, recomputes)
            with offloading(unit, self.step.history) if recomputes else nullcontext():
                return published(segment_of(unit, unit.name, role).run(call, self.step))

        return _inside_hooks(packed.call, record)(*args, **kwargs)


def _inside_hooks(call: Call, code: Code) -> Code:
    """A library's hooks, such as FSDP's, run once, and outside the node."""
    return call.unit.with_hooks(code) if call.has_hooks_to_run else code
