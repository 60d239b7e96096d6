"""Puts NaN around a kernel's buffers. A read outside them then spoils the result, and a write outside them shows."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._runtime.private import pytree

_LEAST_BYTES = 2**14
_MOST_BYTES = 2**20  # a tile's worth of rows, so that a stray write lands in the fence and harms nothing
_UNWRITTEN = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty}

# 16-bit words that are NaN in every float dtype. Buffers take them in turn, as arithmetic keeps a NaN's bits: with one
# pattern, a kernel could copy one fence to another unseen.
_NAN_WORDS = range(-15, 0)


class _Buffer(NamedTuple):
    fences: tuple[Tensor, Tensor]  # its bytes before and after the tensor
    word: int

    def is_breached(self) -> Tensor:
        before, after = self.fences
        pattern = torch.full((len(after) // 2 + 1,), self.word, dtype=torch.int16, device=after.device)
        pattern = pattern.view(torch.uint8)
        skipped = after.storage_offset() % 2
        return (before != pattern[: len(before)]).any() | (after != pattern[skipped : skipped + len(after)]).any()


def _extent(x: Tensor) -> int:
    """The bytes from its first element to its last."""
    return x.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)))


def _memory_of(tree: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)}


class Fences(TorchFunctionMode):
    """Inside it, each new tensor lies between fences. One that nothing has written yet is NaN itself."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[_Buffer] = []
        self._words = itertools.cycle(_NAN_WORDS)

    def around(self, x: Tensor, copies: bool = True) -> Tensor:
        """A tensor like x, between fences."""
        if not x.numel() or x.is_meta or 0 in x.stride():
            return x
        extent = _extent(x)
        width = min(max(_LEAST_BYTES, 1 << extent.bit_length()), _MOST_BYTES)
        word = next(self._words)
        words = torch.full((width + 4 * (extent // 8 + 1),), word, dtype=torch.int16, device=x.device)
        memory = words.view(torch.uint8)
        self._buffers.append(_Buffer((memory[:width], memory[width + extent :]), word))
        inside = memory.view(x.dtype).as_strided(x.shape, x.stride(), width // x.itemsize)
        return inside.copy_(x) if copies else inside

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = type(result) is Tensor and _memory_of(result).isdisjoint(_memory_of((args, kwargs)))
        return self.around(result, copies=func not in _UNWRITTEN) if is_new else result

    def are_breached(self) -> bool:
        return any(buffer.is_breached() for buffer in self._buffers)
