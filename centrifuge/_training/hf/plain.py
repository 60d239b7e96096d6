"""The patch of a plain PyTorch model, whose layers call `scaled_dot_product_attention`."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from centrifuge._training.hf.attention import attention
from centrifuge._training.hf.state import Layers, Patch, find_layers, take_batch
from centrifuge._training.hf.wrappers import inside_segment
from centrifuge._training.ops.linear import linear_gradients
from centrifuge._training.ops.rows import refuse_second_derivative
from centrifuge._training.replay.tape import Func, as_gemm
from centrifuge._training.selection.graph import steps_behind
from centrifuge._training.selection.loss import Logits, selected_loss
from centrifuge._training.selection.settings import Settings
from centrifuge._training.selection.step import Step


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if query.dim() != 4:
        raise NotImplementedError(f"Centrifuge needs [batch, heads, seq, dim] in attention; got {list(query.shape)}")
    if attn_mask is not None and is_causal:
        raise NotImplementedError("Centrifuge takes attn_mask or is_causal in attention; merge them into one mask.")
    return attention(None, query, key, value, attn_mask, dropout=dropout_p, is_causal=is_causal, scaling=scale)[0]


class _OurAttention(TorchFunctionMode):
    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return _sdpa(*args, **(kwargs or {})).transpose(1, 2)
        return func(*args, **(kwargs or {}))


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

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, kwargs = self.step, kwargs or {}
        if step.layout.shape and not inside_segment.get() and torch.is_grad_enabled():
            if (gemm := as_gemm(func, args, kwargs)) and gemm.x.dim() == 3 and steps_behind(gemm.x) == {step}:
                return _Head.apply(gemm.x, gemm.weight, gemm.bias, step)
            if func is F.cross_entropy and (loss := self._loss(*args, **kwargs)) is not None:
                return loss
        return func(*args, **kwargs)

    def _loss(self, logits: Tensor, targets: Tensor, ignore_index: int, reduction: str, **others: Any) -> Tensor | None:
        shape = self.step.layout.shape
        plain = all(x is None or (isinstance(x, float) and x == 0) for x in others.values()) and reduction != "none"
        if not plain or targets.shape not in (shape, (shape[0] * shape[1],)) or targets.is_floating_point():
            return None
        if steps_behind(logits) != {self.step}:
            return None
        by_row = Logits(logits.movedim(1, -1).reshape(*shape, -1))
        return selected_loss(by_row, targets.reshape(shape), self.step, 1 if reduction == "sum" else None, ignore_index)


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
        self.settings = settings

    def around_layer(self) -> AbstractContextManager[Any]:
        return _OurAttention()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and not (torch.is_grad_enabled() and self.applies()):
            take_batch(kwargs)  # the same batches serve for evaluation
        return super().__call__(*args, **kwargs)

    @torch.compiler.disable
    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        with self.stepping(take_batch(kwargs), (args, kwargs)) as now, _HeadAndLoss(now.step):
            output = self.__wrapped__(*args, **kwargs)
        self.latest.compactor = None  # it is for a head of ours
        return output
