"""What `patch` puts on a model's layers, head and loss.

These are objects, not closures, so that a copied or unpickled model gets wrappers of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils.output_capturing import _active_collector

from centrifuge.integrations._attention import engaged, running
from centrifuge.integrations._masks import Deferred
from centrifuge.training._loss import selected_loss
from centrifuge.training._replay import swapped, tensors_in
from centrifuge.training._segment import Segment
from centrifuge.training._step import Step, steps_behind

_inside_segment: ContextVar[bool] = ContextVar("centrifuge_inside_segment", default=False)


class Latest:
    """A model's latest step. Copies start without one."""

    step: Step | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Latest, ()


class Wrapper:
    """Stands in for a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.previous, self.active = module, vars(module).get("forward"), True
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.previous or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and torch.is_grad_enabled() and self.applies():
            return self.filtered(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def applies(self) -> bool:
        return self.module.training

    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        """If something has wrapped this wrapper since, it stays, and only passes calls on."""
        self.active = False
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self.previous is not None:
                vars(self.module)["forward"] = self.previous


class LayerWrapper(Wrapper):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module)
        self.segment = Segment(f"{name} ({type(module).__name__})")

    def applies(self) -> bool:
        return not _inside_segment.get()

    @torch.compiler.disable
    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        if (now := running.get()) is None:
            if any(isinstance(x, Deferred) for x in (*args, *kwargs.values())):
                raise NotImplementedError(
                    f"{self.segment.name} was run again by an outside checkpoint wrapper. Remove the wrapper, "
                    "and call model.gradient_checkpointing_enable() instead."
                )
            return self.__wrapped__(*args, **kwargs)
        config, collector = now.config, _active_collector.get() or {}
        side_keys = [key for key in collector if "hidden_states" not in key]

        def forward(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            side: dict[str, list[Tensor]] = {key: [] for key in side_keys}
            collecting, inside = _active_collector.set(side), _inside_segment.set(True)
            try:
                with engaged(config), swapped(vars(self.module), "gradient_checkpointing", False):
                    return self.__wrapped__(*args, **kwargs), side
            finally:
                _inside_segment.reset(inside)
                _active_collector.reset(collecting)

        hidden = tensors_in((args, kwargs))[0]
        now.step.shape, now.step.device = tuple(hidden.shape[:2]), hidden.device
        out, side = self.segment.run(self.module, forward, args, kwargs, now.step, self.module in now.recomputed)
        for key, values in side.items():
            collector[key].extend(values)
        return out


class HeadWrapper(Wrapper):
    def __init__(self, module: nn.Module, latest: Latest) -> None:
        super().__init__(module)
        self.segment, self.latest = Segment(f"the LM head ({type(module).__name__})", is_head=True), latest

    def applies(self) -> bool:
        return super().applies() and self.latest.step is not None and not _inside_segment.get()

    def _forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        inside = _inside_segment.set(True)
        try:
            return self.__wrapped__(*args, **kwargs), ()
        finally:
            _inside_segment.reset(inside)

    @torch.compiler.disable
    def filtered(self, *args: Any, **kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        # A frozen backbone leaves no graph to find the step in.
        steps = list(steps_behind(hidden)) if hidden.requires_grad else [self.latest.step]
        if len(steps) != 1 or hidden.dim() != 3:
            return self.__wrapped__(*args, **kwargs)
        (step,) = steps
        assert step is not None
        return self.segment.run(self.module, self._forward, args, kwargs, step)[0]


class LossWrapper:
    """Stands in for `model.loss_function`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.stock: Callable[..., Tensor] = model.loss_function

    def __call__(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return (
            self._filtered(logits, *args, **kwargs)
            if self.model.training and logits.requires_grad
            else self.stock(logits, *args, **kwargs)
        )

    @torch.compiler.disable
    def _filtered(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        steps = steps_behind(logits)
        if len(steps) != 1:
            return self.stock(logits, *args, **kwargs)
        if self.stock is not ForCausalLMLoss:
            raise NotImplementedError(
                "Centrifuge selects tokens for transformers' causal-LM loss, and this model has a loss_function of "
                "its own. Leave out labels, and compute a masked loss from the logits."
            )
        return _causal_lm_loss(steps.pop(), logits, *args, **kwargs)


def _causal_lm_loss(
    step: Step,
    /,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    if logits.shape != (*step.shape, vocab_size):
        raise NotImplementedError(
            f"To select tokens, Centrifuge needs logits of shape {[*step.shape, vocab_size]}; got "
            f"{list(logits.shape)}. Leave out logits_to_keep, or leave out labels and compute the loss from the logits."
        )
    if targets.shape not in (step.shape, (step.shape[0] * step.shape[1],)):
        raise ValueError(f"labels must have shape {list(step.shape)}, as the input; got {list(targets.shape)}")
    return selected_loss(logits, targets.reshape(step.shape), step, num_items_in_batch, ignore_index)
