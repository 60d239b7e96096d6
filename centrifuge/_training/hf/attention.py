"""The attention of a training forward pass and of its replay."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from centrifuge._hf.interface import stock_attention, stock_mask_for, unknown_tensors
from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs
from centrifuge._training.hf.compacting import Compactor
from centrifuge._training.hf.parts import NeedsParts, between
from centrifuge._training.ops.attention import check_inputs
from centrifuge._training.ops.passes import Attention
from centrifuge._training.ops.visibility import Visibility
from centrifuge._training.replay.gates import detached_where_dropped
from centrifuge._training.replay.tape import ReplayError, attend
from centrifuge._training.selection.step import Step


class OwnAttention(Exception):
    """Why the model's attention cannot be ours."""


@dataclass
class Running:
    """The training forward pass that is under way."""

    step: Step
    passed_through: set[str]  # the caller's own keywords, which reach attention unread
    recomputed: set[nn.Module]
    around_layer: Callable[[], AbstractContextManager[Any]]
    compactor: Compactor

    @contextmanager
    def resumed(self) -> Iterator[None]:
        token = running.set(self)
        try:
            yield
        finally:
            running.reset(token)


running: ContextVar[Running | None] = ContextVar("centrifuge_forward", default=None)


def _with_dropout(now: Running, stock: Callable[..., Any], *qkv: Tensor) -> Any:
    """The stock kernel draws the stock numbers. It runs between the parts, on all rows."""
    now.step.history.warn_once(
        "Centrifuge leaves attention on all rows, as it has dropout; the rest of each layer shrinks. "
        "With the model's attention dropout at 0, attention shrinks too."
    )
    k, v = (detached_where_dropped(x.transpose(1, 2), 0, now.step, "attention").transpose(1, 2) for x in qkv[1:])
    return stock(qkv[0], k, v)


def _stock(now: Running, module: Any, mask: Any, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Any:
    now.compactor.visibility(mask, options.get("cu_seq_lens_q"), q)
    if module is None:
        names = {"dropout_p": options["dropout"], "is_causal": options["is_causal"], "scale": options["scaling"]}
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **names).transpose(1, 2), None
    return stock_attention(module, q, k, v, stock_mask_for(mask), **options)


def _visibility(now: Running, module: Any, mask: object, q: Tensor, options: dict[str, Any]) -> Visibility:
    causal = options.get("is_causal")
    if mask is None and not (getattr(module, "is_causal", True) if causal is None else causal):
        raise ReplayError("its attention is not causal")
    return now.compactor.visibility(mask, options.get("cu_seq_lens_q"), q)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    now, sinks, width = running.get(), options.get("s_aux"), value.shape[-1]
    if key.dim() == 4 and key.shape[2] != query.shape[2]:
        raise ReplayError("its attention takes keys from another sequence, as cross-attention does")
    if (layer := between.get()) and now:
        if options.get("dropout"):
            stock = functools.partial(_stock, now, module, attention_mask, options)
            return _with_dropout(now, stock, query, key, value)
        return layer.attend(functools.partial(attention, module), query, key, value, attention_mask, **options)
    padded = F.pad(value, (0, query.shape[-1] - width)) if width < query.shape[-1] else value  # latent attention

    def describe() -> Attention:
        assert now is not None
        if options.get("dropout"):
            raise NeedsParts
        if reason := unknown_tensors(options, now.passed_through):
            raise OwnAttention(reason)
        q, k, v = autocast_inputs(query, key, padded)
        check_inputs(q, k, v)
        scale = options.get("scaling")
        return Attention(
            _visibility(now, module, attention_mask, q, options),
            q.shape[-1] ** -0.5 if scale is None else float(scale),
            options.get("softcap") or None,
            backends.choose(now.step.settings.backend, q.device, q.dtype, q.shape[-1]),
        )

    out = attend(query, key, padded, sinks, describe)
    if out is None:  # a layer that needs no backward
        if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
            raise ReplayError(f"{type(module).__name__} attends outside the decoder layers")
        q, k, v = autocast_inputs(query, key, padded)
        out = describe().forward(q, k, v, sinks).out
    return out if padded is value else out[..., :width].contiguous(), None
