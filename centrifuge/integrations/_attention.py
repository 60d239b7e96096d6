"""The attention of a training forward pass and of its replay."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from centrifuge.integrations import _masks
from centrifuge.integrations._engage import NAME, NOT_FOR_ATTENTION, prefilling, stock_attention, stock_mask
from centrifuge.ops import _backends
from centrifuge.ops._attention import check_inputs
from centrifuge.ops._attention_passes import Attention, autocast_inputs
from centrifuge.ops._visibility import Visibility
from centrifuge.training._step import Step
from centrifuge.training._tape import ReplayError, attend


@dataclass
class Running:
    """The training forward pass that is under way."""

    step: Step
    config: PreTrainedConfig | None
    passed_through: set[str]  # the caller's own keywords, which reach attention unread
    recomputed: set[nn.Module]
    around_layer: Callable[[], AbstractContextManager[Any]]
    masks: dict[tuple[int, int], tuple[object, Visibility]] = field(default_factory=dict)


running: ContextVar[Running | None] = ContextVar("centrifuge_forward", default=None)


def _mask(**arguments: Any) -> Any:
    if running.get() is None and prefilling.get() is None:
        return stock_mask(**arguments)
    if isinstance(arguments.get("q_offset"), Tensor):  # a static cache's own counter, which its layers advance
        arguments["q_offset"] = int(arguments["q_offset"])
    return _masks.Deferred(arguments)


def _refuse_dropout(config: PreTrainedConfig | None, dropout: float) -> None:
    names = (
        [k for k, v in vars(config).items() if "att" in k and "drop" in k and isinstance(v, float)] if config else []
    )
    setting = names[0] if names else "attention_dropout" if config else "dropout_p"
    raise NotImplementedError(
        f"Centrifuge does not support attention dropout ({setting}={dropout}). "
        f"Build the model with {setting}=0.0; its other dropout can stay."
    )


def _visibility(now: Running, module: Any, mask: object, q: Tensor, options: dict[str, Any]) -> Visibility:
    causal = options.get("is_causal")
    if mask is None and not (getattr(module, "is_causal", True) if causal is None else causal):
        raise ReplayError("its attention is not causal")
    boundaries = options.get("cu_seq_lens_q")
    key, batch, seq = (id(mask), id(boundaries)), q.shape[0], q.shape[2]
    if key not in now.masks:
        found = _masks.read(mask, batch, seq)
        if boundaries is not None:
            found = _masks.with_documents(found, boundaries, batch, seq)
        now.masks[key] = (mask, boundaries), found  # held, so that their ids stay theirs
    now.step.visibility = now.masks[key][1]
    return now.masks[key][1]


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    if prefill := prefilling.get():
        return prefill(module, query, key, value, attention_mask, **options)
    now, sinks, width = running.get(), options.get("s_aux"), value.shape[-1]
    padded = F.pad(value, (0, query.shape[-1] - width)) if width < query.shape[-1] else value  # latent attention

    def describe() -> Attention:
        assert now is not None
        if options.get("dropout"):
            _refuse_dropout(now.config, options["dropout"])
        tensors = {name for name, x in options.items() if isinstance(x, Tensor)}
        if unknown := tensors - (now.passed_through - {"position_bias"}) - NOT_FOR_ATTENTION - {"s_aux"}:
            raise ReplayError(f"its attention takes {', '.join(sorted(unknown))}, which the kernels lack")
        q, k, v = autocast_inputs(query, key, padded)
        check_inputs(q, k, v)
        scale = options.get("scaling")
        return Attention(
            _visibility(now, module, attention_mask, q, options),
            q.shape[-1] ** -0.5 if scale is None else float(scale),
            options.get("softcap") or None,
            _backends.choose(now.step.settings.backend, q.device, q.dtype, q.shape[-1]),
        )

    out = attend(query, key, padded, sinks, describe)
    if out is None and now is None:  # another thread runs a model with the same config
        return stock_attention(module, query, key, value, attention_mask, **options)
    if out is None:  # a layer that needs no backward
        if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
            raise ReplayError(f"{type(module).__name__} attends outside the decoder layers")
        q, k, v = autocast_inputs(query, key, padded)
        out = describe().forward(q, k, v, sinks).out
    return out if padded is value else out[..., :width].contiguous(), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, _mask)
