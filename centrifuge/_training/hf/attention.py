"""The attention of a training forward pass and of its replay."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from centrifuge._hf.interface import unknown_tensors
from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs
from centrifuge._training.hf.compacting import Compactor
from centrifuge._training.ops.attention import check_inputs
from centrifuge._training.ops.passes import Attention
from centrifuge._training.ops.visibility import Visibility
from centrifuge._training.replay.tape import ReplayError, attend
from centrifuge._training.selection.step import Step


@dataclass
class Running:
    """The training forward pass that is under way."""

    step: Step
    config: PreTrainedConfig | None
    passed_through: set[str]  # the caller's own keywords, which reach attention unread
    recomputed: set[nn.Module]
    around_layer: Callable[[], AbstractContextManager[Any]]
    compactor: Compactor


running: ContextVar[Running | None] = ContextVar("centrifuge_forward", default=None)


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
    return now.compactor.visibility(mask, options.get("cu_seq_lens_q"), q)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    now, sinks, width = running.get(), options.get("s_aux"), value.shape[-1]
    padded = F.pad(value, (0, query.shape[-1] - width)) if width < query.shape[-1] else value  # latent attention

    def describe() -> Attention:
        assert now is not None
        if options.get("dropout"):
            _refuse_dropout(now.config, options["dropout"])
        if reason := unknown_tensors(options, now.passed_through):
            raise ReplayError(reason)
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
