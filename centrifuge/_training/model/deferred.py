"""Logits that are not computed until something other than the loss needs them.

A model's own `forward` runs unchanged. Its head returns `DeferredLogits`, which notes scaling, soft-capping
and casts, and turns into a tensor at any other use.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from centrifuge._runtime.private import pytree, version_of
from centrifuge._training.packing.loss import Logits
from centrifuge._training.packing.rows import Packing

_SAMPLED = 4096


def _sample(p: Tensor) -> Tensor:
    """Fused optimizers and `.data` change a weight without changing its version."""
    rows = p.detach()[:: max(1, p.numel() // _SAMPLED)]
    return rows.flatten()[:_SAMPLED].clone().view(torch.uint8)


class _Projection:
    """A linear head's call that has not been made."""

    def __init__(self, head: nn.Linear, hidden: Tensor, packing: Packing, compute: Callable[[Tensor], Tensor]) -> None:
        self.packing = packing
        self.head = head
        self.hidden = hidden
        self.compute = compute
        kind = hidden.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.dtype = self.autocast[1] if self.autocast[2] and hidden.dtype != torch.float64 else hidden.dtype
        self.weight = head.weight
        self.bias = head.bias
        self._seen = {name: (p, version_of(p), _sample(p)) for name, p in head.named_parameters()}

    @functools.cached_property
    def value(self) -> Tensor:
        for name, (p, version, sample) in self._seen.items():
            same = getattr(self.head, name) is p and version_of(p) == version and p.untyped_storage().nbytes()
            if not same or not torch.equal(sample, _sample(p).to(sample.device)):
                raise RuntimeError(
                    "These logits were left to be computed when asked for, and the head's weights have since "
                    "been changed or sharded. Read them before the backward, or patch with fused_head=False."
                )
        with torch.autocast(*self.autocast):
            return self.compute(self.hidden)


def resolved(tree: Any) -> Any:
    return pytree.tree_map_only(DeferredLogits, lambda x: x.tensor, tree)


class DeferredLogits:
    def __init__(self, projection: _Projection, steps: tuple[Callable[[Tensor], Tensor], ...] = ()) -> None:
        self._projection = projection
        self._steps = steps
        self._scale = 1.0
        self._cap = 0.0
        hidden = projection.hidden
        self.shape = torch.Size((*projection.packing.shape, len(projection.weight)))
        self.dtype = projection.dtype
        self.device = hidden.device
        self.requires_grad = True

    @classmethod
    def of(
        cls, head: nn.Linear, hidden: Tensor, packing: Packing, compute: Callable[[Tensor], Tensor]
    ) -> DeferredLogits:
        return cls(_Projection(head, hidden, packing, compute))

    @functools.cached_property
    def tensor(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            return functools.reduce(lambda x, step: step(x), self._steps, self._projection.value)

    def for_loss(self) -> Logits:
        """The logits as the loss takes them. Once the logits exist, they may have been changed in place."""
        source = self._projection
        if "value" in vars(source):
            return Logits(self.tensor)
        return Logits(
            source.hidden.to(source.dtype), source.weight, source.bias, self._scale, self._cap or None, source.packing
        )

    def _then(self, step: Callable[[Tensor], Tensor], **changes: Any) -> Any:
        if "value" in vars(self._projection) or not torch.is_grad_enabled():
            return step(self.tensor)
        later = DeferredLogits(self._projection, (*self._steps, step))
        vars(later).update({"_scale": self._scale, "_cap": self._cap, "dtype": self.dtype} | changes)
        return later

    def _scaled(self, operation: Callable[[Any, Any], Any], factor: Any) -> Any:
        if type(factor) not in (int, float) or not factor:
            return operation(self.tensor, resolved(factor))
        name = "_cap" if self._cap else "_scale"
        return self._then(lambda x: operation(x, factor), **{name: operation(getattr(self, name), factor)})

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, factor: Any) -> Any:
        return self._scaled(operator.truediv, factor)

    def tanh(self) -> Any:
        return self.tensor.tanh() if self._cap else self._then(torch.tanh, _cap=1.0)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        probe = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if probe.device != self.device or probe.dtype not in (self.dtype, torch.float32):
            return self.tensor.to(*args, **kwargs)
        return self if probe.dtype == self.dtype else self._then(Tensor.float, dtype=probe.dtype)

    def float(self) -> Any:
        return self.to(torch.float32)

    def contiguous(self) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        return func(*resolved(args), **resolved(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.tensor.__reduce_ex__(protocol)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.tensor, name)(*resolved(args))


for _name in "add radd iadd sub rsub isub rtruediv matmul pow neg lt le gt ge getitem setitem len".split():  # noqa: SIM905
    setattr(DeferredLogits, f"__{_name}__", _forwarded(f"__{_name}__"))


class _FieldName(str):
    """Equal to the plain name, and another object."""


@functools.cache
def _resolving(base: Any) -> Any:
    """A model output that gives a tensor for `logits`.

    FSDP2 and others go through `dataclasses.fields`, to copy an output or to hook its tensors. That does not count as
    asking, and shows in that they pass the field's own name.
    """
    field = copy.copy(base.__dataclass_fields__["logits"])
    field.name = _FieldName("logits")

    class Resolving(base):
        __dataclass_fields__: ClassVar = base.__dataclass_fields__ | {"logits": field}

        def __getattr__(self, name: str) -> Any:
            if name != "logits":
                return object.__getattribute__(self, name)
            return vars(self)[name] if name is field.name else resolved(vars(self)[name])

        @property
        def logits(self) -> Any:
            raise AttributeError  # for `__getattr__`, which is given the name

        @logits.setter
        def logits(self, value: Any) -> None:
            self.__dict__["logits"] = value

        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, slice):
                return tuple(self[name] for name in list(self)[key])
            value = dict(self.items())[key if isinstance(key, str) else list(self)[key]]
            return value.tensor if isinstance(value, DeferredLogits) else value

        def __reduce__(self) -> Any:
            return base(**self).__reduce__()

    Resolving.__name__ = Resolving.__qualname__ = base.__name__
    return Resolving


def resolving_output(output: Any) -> Any:
    if isinstance(output, dict) and hasattr(output, "to_tuple") and isinstance(output.get("logits"), DeferredLogits):
        return _resolving(type(output))(**dict(output.items()))
    return resolved(output)
