"""Starts a pass, and takes each intercepted call through the strategy.

It also deals with what may surround any call: a user's hooks, and a checkpoint that runs it again in the backward.
"""

import weakref
from contextlib import ExitStack
from typing import Any

import torch

from centrifuge._runtime import private
from centrifuge._training.layers import checkpoints
from centrifuge._training.layers.unit import Code, Unit, in_backward, running
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.lazy import LazyBatch, materialize
from centrifuge._training.packing.request import Request
from centrifuge._training.strategies.context import Call
from centrifuge._training.strategies.packed_calls import PackedCall, side_outputs
from centrifuge._training.strategies.strategy import Prepared, Strategy


class Driver:
    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.context = strategy.context
        self._backward_pass = -1  # in which checkpoints may run the layers again
        # A hook on each layer's result takes the host's time. Only the output gets one, unless a layer is checkpointed.
        self._watches_layers = bool(self.context.survey.hooked) or self.context.returns_hidden_states

    def run(self, backbone: Code, request: Request) -> Any:
        token = running.set(self)
        try:
            output = self.strategy.forward(backbone, request)
            self._watch_backward(output)
        finally:
            running.reset(token)
            self.context.forward_finished = True
        self.context.packer.end()
        return output

    # The units call these two.

    def takes(self, unit: Unit) -> bool:
        context = self.context
        if context.is_in_packed_call or (context.forward_finished and unit not in context.rows_used):
            return False
        return self.strategy.takes(unit)

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = private.selective_checkpoint()
        if mode is None:
            return self._call(unit, args, kwargs)
        # A selective checkpoint counts the ops of both its runs, and ours are not the same in both.
        before = self.context.selective_checkpoint
        self.context.selective_checkpoint = mode
        try:
            with private.with_mode(mode, False):
                return self._call(unit, args, kwargs)
        finally:
            self.context.selective_checkpoint = before

    def _call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self.context
        is_layer = unit in context.layers
        if is_layer and not context.step.layout.shape:
            context.enter_first_layer(unit, (args, kwargs))
        forward = unit.module.forward
        if not self._hooks_need_the_batch(unit):
            return self._through_strategy(Call(unit, (args, kwargs), forward, has_hooks_to_run=is_layer))

        def inside_hooks(*args: Any, **kwargs: Any) -> Any:
            return materialize(self._through_strategy(Call(unit, (args, kwargs), forward, has_hooks_to_run=False)))

        args, kwargs = materialize((args, kwargs))
        return unit.with_hooks(inside_hooks)(*args, **kwargs)

    def _hooks_need_the_batch(self, unit: Unit) -> bool:
        """A library's hooks on a layer, such as FSDP's, run on the packed rows. A user's see `[batch, seq]`."""
        context = self.context
        if unit not in context.layers:
            return private.have_hooks(unit.chain)
        return context.returns_hidden_states or context.survey.is_hooked(unit)

    def _through_strategy(self, call: Call) -> Any:
        context = self.context
        prepared = self.strategy.prepare(call)
        if prepared is None:
            return context.invoke(call.code, *materialize(call.arguments))
        context.is_in_packed_call = isinstance(prepared, PackedCall)
        try:
            result = self.strategy.run(prepared)
        finally:
            context.is_in_packed_call = False
        self._watches_layers |= _may_be_checkpointed(prepared)
        if self._watches_layers and call.unit in context.layers:
            self._watch_backward(result)
        if isinstance(prepared, PackedCall):
            for key, count in prepared.side_counts.items():
                self._watch_backward(side_outputs()[key][count:])
        return self.strategy.finish(prepared, result)

    # A checkpoint's second run.

    def _watch_backward(self, result: Any) -> None:
        """Has this pass take the units' calls again, once a backward reaches these results."""
        if self.context.forward_finished:
            return
        for x in tensors_in(result):
            node = (x.rows if type(x) is LazyBatch else x).grad_fn
            if node is not None:
                node.register_prehook(self._resume)

    def _resume(self, _: object) -> None:
        in_backward.interceptor = weakref.ref(self)
        if self._backward_pass == private.backward_pass():
            return
        self._backward_pass = private.backward_pass()
        stack = ExitStack()
        stack.callback(_pause, vars(in_backward), in_backward.interceptor)
        stack.enter_context(self.context.naming_ours())
        private.after_backward(weakref.finalize(self, stack.close))  # after an error, it runs when the graph is freed


def _may_be_checkpointed(prepared: Prepared) -> bool:
    """Around the call, a checkpoint hooks what autograd saves, or turns gradients off. Inside it, we cannot see one."""
    if private.saving_hook() is not None or not torch.is_grad_enabled():
        return True
    return not isinstance(prepared, PackedCall) or checkpoints.has_flag(prepared.call.unit.module)


def _pause(of_the_backwards_thread: dict[str, Any], driver: object) -> None:
    if of_the_backwards_thread["interceptor"] is driver:
        of_the_backwards_thread["interceptor"] = None
