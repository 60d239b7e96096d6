"""What follows the layers in a filtered pass: a head's backward skips the rows that have no gradient."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from centrifuge._runtime.private import modules_of
from centrifuge._training.filtering.graph import steps_behind
from centrifuge._training.filtering.replay.node import Role
from centrifuge._training.filtering.replay.segment import Segment, ToRecord
from centrifuge._training.filtering.replay.tape import as_gemm, refusals
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.unit import Code
from centrifuge._training.ops.linear import linear_gradients
from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.packing.lazy import materialize
from centrifuge._training.packing.loss import Logits

_segments: WeakKeyDictionary[nn.Module, Segment] = WeakKeyDictionary()


def run_head(step: FilteredStep, head: nn.Module, forward: Code, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """For a transformers model's head, where the loss does not take its place."""
    if head not in _segments:
        _segments[head] = Segment(f"the LM head ({type(head).__name__})", Role.HEAD)
    segment = _segments[head]
    arguments = parallelism.on_device_of(head, ((hidden,), kwargs))
    with refusals(segment.name):
        call = ToRecord(modules_of(head), lambda *args, **kwargs: (forward(*args, **kwargs), ()), arguments)
        return segment.run(call, step)[0]


class _PlainHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, step: FilteredStep) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.centrifuge_step = step
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad
        rows = ctx.centrifuge_step.audit.active_rows(dy, "the head")
        dx, dweight, dbias = linear_gradients(rows.gather(dy), rows.gather(x) if needed[1] else None, weight, needed)
        return None if dx is None else rows.scatter(dx), dweight, dbias, None


class PlainHeadAndLoss(TorchFunctionMode):
    """For a plain model. Outside its layers, it takes the GEMMs on their output, and a cross-entropy over all rows."""

    def __init__(self, step: FilteredStep, is_in_layer: Callable[[], bool]) -> None:
        super().__init__()
        self.step = step
        self.is_in_layer = is_in_layer

    def __torch_function__(self, func: Code, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = None
        if self.step.layout.shape and not self.is_in_layer() and torch.is_grad_enabled():
            out = self._loss(*args, **kwargs) if func is F.cross_entropy else self._head(func, args, kwargs)
        return func(*args, **kwargs) if out is None else out

    def _head(self, func: Code, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        gemm = as_gemm(func, args, kwargs)
        if gemm is None or gemm.quantized or gemm.x.dim() != 3:
            return None
        x = materialize(gemm.x)
        return _PlainHead.apply(x, gemm.weight, gemm.bias, self.step) if steps_behind(x) == {self.step} else None

    def _loss(self, logits: Tensor, targets: Tensor, ignore_index: int, reduction: str, **others: Any) -> Tensor | None:
        logits = materialize(logits)
        shape = self.step.layout.shape
        has_options = any(x is not None and not (isinstance(x, float) and x == 0) for x in others.values())
        has_a_label_for_each_row = targets.shape in (shape, (shape[0] * shape[1],)) and not targets.is_floating_point()
        if has_options or reduction == "none" or not has_a_label_for_each_row or steps_behind(logits) != {self.step}:
            return None
        by_row = Logits(logits.movedim(1, -1).reshape(*shape, -1))
        return self.step.mean_loss(by_row, targets.reshape(shape), 1 if reduction == "sum" else None, ignore_index)
