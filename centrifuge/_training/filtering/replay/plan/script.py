"""What a layer did in one call, in a form that holds for any batch. Calls with one script have one backward."""

from collections.abc import Callable, Hashable
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private

_CONSTANTS = {str, bool, NoneType, EllipsisType, torch.dtype, torch.device, torch.memory_format, torch.layout}
_WITHOUT_RESULT = {Tensor.__setitem__, private.set_grad_enabled, private.assert_async}
_SEQUENCES, _TENSORS = (tuple, list), {Tensor, torch.nn.Parameter}
_LEAST_SIZE = 8  # a smaller number may be an axis or a power, and so stands for itself


class Script:
    """One line for each call into PyTorch: the function, its constants, and where its tensors came from."""

    def __init__(self, shape: tuple[int, ...], names: dict[int, Hashable]) -> None:
        """`names` tells the layer's own tensors apart, by their ids. It gains those that the layer makes."""
        batch, seq = shape
        sizes = {batch: "batch", batch * seq: "tokens", seq: "seq"}
        self._sizes, self._names = {n: name for n, name in sizes.items() if n >= _LEAST_SIZE}, names
        self._tokens = batch * seq
        self.lines: list[Hashable] = []
        self.floats: set[float] = set()  # such as an adapter's scale
        self.obstacle: str | None = None  # what the lines leave out

    def name(self, x: Any) -> Hashable:
        if (kind := type(x)) is int:
            is_multiple = x > self._tokens >= _LEAST_SIZE and not x % self._tokens  # as the rows for experts are
            return ("tokens", x // self._tokens) if is_multiple else self._sizes.get(x, x)
        if kind in _CONSTANTS:
            return x
        if kind is slice:
            return slice, self.name(x.start), self.name(x.stop), self.name(x.step)
        if isinstance(x, Tensor):
            if (name := self._names.get(id(x))) is None:
                self.obstacle = "it uses a tensor that is not its argument, parameter or buffer, or a kernel of its own"
            return name
        if isinstance(x, _SEQUENCES):
            return tuple(map(self.name, x))
        if isinstance(x, float):
            if x == x:
                self.floats.add(x)
            return x
        self.obstacle = f"it passes a {type(x).__name__} to PyTorch"
        return None

    def closed(self, ends: list[Tensor], *settings: Hashable) -> Hashable:
        """All of it, with the tensors whose gradients are given or wanted."""
        return *self.lines, self.name(ends), *settings

    def note(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        """Runs for every op of a forward pass, so the usual cases come first and call nothing."""
        names, lines = self._names, self.lines
        line: list[Hashable] = [func]
        for x in args:
            line.append((type(x) in _TENSORS and names.get(id(x))) or self.name(x))
        if kwargs:
            line += *kwargs, *map(self.name, kwargs.values())
        if type(out) is Tensor:
            names[id(out)] = "result", len(lines), len(line)
            lines.append((*line, out.dtype, out.requires_grad))
            return
        for x in (out,) if not isinstance(out, _SEQUENCES) else out:
            if isinstance(x, Tensor):
                names[id(x)] = "result", len(lines), len(line)
                line += x.dtype, x.requires_grad
            elif func not in _WITHOUT_RESULT:
                self.obstacle = f"it calls {getattr(func, '__qualname__', func)}"
        lines.append(tuple(line))
