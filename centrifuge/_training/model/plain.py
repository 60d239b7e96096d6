"""The patch of a plain PyTorch model, whose layers call `scaled_dot_product_attention`."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from centrifuge._training.filtering.graph import steps_behind
from centrifuge._training.filtering.loss import mean_loss
from centrifuge._training.filtering.replay.tape import Func, as_gemm
from centrifuge._training.filtering.step import Step
from centrifuge._training.model.running import Running
from centrifuge._training.model.state import Layers, Patch, find_layers, take_batch
from centrifuge._training.ops.linear import linear_gradients
from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.lazy import whole
from centrifuge._training.packing.loss import Logits
from centrifuge._training.packing.packer import Request
from centrifuge._training.settings import Settings


class _Head(torch.autograd.Function):
    """A GEMM after the layers, whose backward skips the rows with no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, step: Step) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.centrifuge_step = step
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows = ctx.centrifuge_step.audit.active_rows(dy, "the head")
        dx, dweight, dbias = linear_gradients(rows.gather(dy), rows.gather(x) if needed[1] else None, weight, needed)
        return None if dx is None else rows.scatter(dx), dweight, dbias, None


class _HeadAndLoss(TorchFunctionMode):
    """Acts outside the layers, on their output's GEMMs and on a plain cross-entropy over all rows."""

    def __init__(self, now: Running) -> None:
        super().__init__()
        self.now, self.step = now, now.step

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, kwargs = self.step, kwargs or {}
        if step.layout.shape and self.now.layer is None and torch.is_grad_enabled():
            if (
                (gemm := as_gemm(func, args, kwargs))
                and gemm.x.dim() == 3
                and steps_behind(x := whole(gemm.x)) == {step}
            ):
                return _Head.apply(x, gemm.weight, gemm.bias, step)
            if func is F.cross_entropy and (loss := self._loss(*args, **kwargs)) is not None:
                return loss
        return func(*args, **kwargs)

    def _loss(self, logits: Tensor, targets: Tensor, ignore_index: int, reduction: str, **others: Any) -> Tensor | None:
        logits = whole(logits)
        shape = self.step.layout.shape
        plain = all(x is None or (isinstance(x, float) and x == 0) for x in others.values()) and reduction != "none"
        if not plain or targets.shape not in (shape, (shape[0] * shape[1],)) or targets.is_floating_point():
            return None
        if steps_behind(logits) != {self.step}:
            return None
        by_row = Logits(logits.movedim(1, -1).reshape(*shape, -1))
        return mean_loss(by_row, targets.reshape(shape), self.step, 1 if reduction == "sum" else None, ignore_index)


def _check(settings: Settings) -> None:
    if settings.reference is not None:
        raise NotImplementedError("A reference model needs a transformers model; pass reference_loss= to yours.")
    if settings.fused_head:
        raise NotImplementedError("fused_head=True needs a transformers model; leave it out.")


class PlainPatch(Patch):
    def __init__(self, model: nn.Module, settings: Settings, layers: Layers) -> None:
        _check(settings)
        if next(find_layers(model, layers), None) is None:
            raise ValueError(f"{type(model).__name__} has no submodule of {layers}; pass its decoder layers' class.")
        super().__init__(model, model, settings, layers)

    def configure(self, settings: Settings) -> None:
        _check(settings)
        super().configure(settings)

    def around(self, now: Running) -> AbstractContextManager[Any]:
        return _HeadAndLoss(now) if now.step.filters else nullcontext()

    def acts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self.trains:
            take_batch(kwargs)  # the same batches serve for evaluation
        return super().acts(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        batch, tokens = take_batch(kwargs), tensors_in((args, kwargs))
        request = functools.partial(Request, args, kwargs, tuple(tokens[0].shape[:2]) if tokens else None)
        output = self.stepping(batch, request, lambda: self.backbone.__wrapped__(*args, **kwargs), compiler)
        self.latest.packer = None  # it is for a head of ours
        return whole(output)
