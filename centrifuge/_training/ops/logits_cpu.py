"""Launches the cross-entropy kernels of csrc/training. Arguments are as in `logits_reference`."""

import ctypes

import torch
from torch import Tensor

from centrifuge._runtime import native

_Tile = native.structure("rows columns is_bf16", "scale cap", "z targets lse weight statistics")


def _launch(kernel: str, z: Tensor, scale: float, cap: float | None, **tensors: Tensor) -> None:
    pointers = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    tile = _Tile(*z.shape, z.dtype == torch.bfloat16, scale, cap or 0.0, z.data_ptr(), **pointers)
    getattr(native.library(), f"centrifuge_logits_{kernel}")(
        ctypes.byref(tile), native.best_isa(), torch.get_num_threads()
    )


def _readable(z: Tensor) -> Tensor:
    return z if z.dtype == torch.bfloat16 else z.float()


def statistics(z: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    found = z.new_empty(3, len(z), dtype=torch.float32)
    _launch("statistics", _readable(z), scale, cap, targets=targets, statistics=found)
    return found


def gradient(z: Tensor, targets: Tensor, lse: Tensor, weight: Tensor, scale: float, cap: float | None) -> None:
    result = _readable(z)
    _launch("gradient", result, scale, cap, targets=targets, lse=lse, weight=weight)
    if result is not z:
        z.copy_(result)
