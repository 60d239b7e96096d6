"""PyTorch's elementwise ops, in the few that a fused kernel has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from centrifuge._runtime import private

aten = torch.ops.aten


@dataclass(frozen=True)
class Value:
    """An fp32 number for each row and column. `make(op, *operands)` adds a node to its kernel."""

    node: int
    make: Callable[..., Value]

    def then(self, op: str, *others: Value | float) -> Value:
        return self.make(op, self, *others)

    def __add__(self, other: Value | float) -> Value:
        return self.make("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.make("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.make("sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.make("mul", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.make("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.make("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + (x * -1).then("exp"))


def _gate(x: Value, approximate: str) -> tuple[Value, Value]:
    """GELU is x times a gate. This is the gate, and its slope."""
    if approximate == "none":
        return 0.5 + 0.5 * (x * math.sqrt(0.5)).then("erf"), (x * x * -0.5).then("exp") / math.sqrt(2 * math.pi)
    scale = 2 * math.sqrt(2 / math.pi)
    gate = _sigmoid(scale * (x + 0.044715 * (x * x) * x))
    return gate, gate * (1 - gate) * scale * (1 + 3 * 0.044715 * (x * x))


def _gelu_backward(dy: Value, x: Value, approximate: str = "none") -> Value:
    gate, slope = _gate(x, approximate)
    return dy * (gate + x * slope)


def _times(x: Value, alpha: float) -> Value:
    return x if alpha == 1 else x * alpha


POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.then("sqrt"),
    -0.5: lambda x: x.then("rsqrt"),
    -1: lambda x: 1 / x,
    -1.5: lambda x: x.then("rsqrt") / x,
}
# Each takes the op's own arguments, with a value in place of each tensor.
FORMULAS: dict[Any, Callable[..., Value]] = {
    private.TO_COPY: lambda x, **_: x,
    aten.clone: lambda x, **_: x,
    aten.add: lambda x, y, alpha=1: x + _times(y, alpha),
    aten.sub: lambda x, y, alpha=1: x - _times(y, alpha),
    aten.rsub: lambda x, y, alpha=1: y - _times(x, alpha),
    aten.mul: lambda x, y: x * y,
    aten.div: lambda x, y: x / y,
    aten.neg: lambda x: x * -1,
    aten.pow: lambda x, power: POWERS[power](x),
    aten.sqrt: POWERS[0.5],
    aten.rsqrt: POWERS[-0.5],
    aten.relu: lambda x: x.then("at_most", 0).then("select", 0, x),
    aten.threshold_backward: lambda dy, x, least: x.then("at_most", least).then("select", 0, dy),
    aten.sigmoid: _sigmoid,
    aten.sigmoid_backward: lambda dy, y: dy * y * (1 - y),
    aten.silu: lambda x: x * _sigmoid(x),
    aten.silu_backward: lambda dy, x: dy * _sigmoid(x) * (1 + x * (1 - _sigmoid(x))),
    aten.gelu: lambda x, approximate="none": x * _gate(x, approximate)[0],
    aten.gelu_backward: _gelu_backward,
    aten.tanh_backward: lambda dy, y: dy * (1 - y * y),
    aten.native_dropout_backward: lambda dy, mask, scale: dy * mask * scale,
}
