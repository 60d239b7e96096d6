"""Hides a layer's tensors from vLLM's compiler.

vLLM shares and caches compiled graphs by the shapes of their inputs, and each layer has its own number of outliers.
So a graph gets only a handle, whose address names the layer.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from centrifuge._bof4.reference import Packed
from centrifuge._runtime.library import define, is_unobserved

_layers: WeakValueDictionary[int, "Opaque"] = WeakValueDictionary()
_CALL = define(
    "_bof4_layer",
    "(Tensor handle, Tensor[] inputs, int width) -> Tensor",
    lambda handle, inputs, width: _layers[handle.data_ptr()].compute(*inputs),
    lambda handle, inputs, width: inputs[0].new_empty(*inputs[0].shape[:-1], width),
)


def as_parameters(weight: Packed | Tensor) -> nn.ParameterList:
    return nn.ParameterList(
        nn.Parameter(x, False) for x in ([weight] if isinstance(weight, Tensor) else weight.tensors())
    )


class Opaque(nn.Module):
    """`compute` gives a row of `width` for each row of its first input."""

    compute: Any

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.width, self.handle = width, nn.Parameter(torch.zeros(1, device=device), False)
        _layers[self.handle.data_ptr()] = self

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.compute(*inputs) if is_unobserved(inputs[0]) else _CALL(self.handle, list(inputs), self.width)
