"""Calls one module on a sample of the batch's rows, in any number, order and shape."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from centrifuge._hf.masks import MaskRead
from centrifuge._runtime.private import pytree
from centrifuge._runtime.sharding import map_rows
from centrifuge._training.layers.attention import MaskBinder, OurMask, OwnAttention
from centrifuge._training.layers.unit import Code
from centrifuge._training.packing.arguments import NeedsParts, output_rows, tensors_in, writes_to
from centrifuge._training.packing.packer import PackedArguments
from centrifuge._training.packing.rows import Packing
from centrifuge._training.probe.order import Operands
from centrifuge._training.probe.row_checks import TrialResult

_SAMPLED_ROWS = 256


class Sample(Packing):
    """Some of the batch's rows, evenly spread. Each other row takes the values of one of them, so a pass is quick."""

    def __init__(self, shape: tuple[int, ...], device: torch.device, most: int) -> None:
        total = shape[0] * shape[1]
        count = min(total, most, _SAMPLED_ROWS)
        super().__init__(shape, device, torch.arange(count, device=device) * total // count)
        self.skipped = 0

    def on(self, device: torch.device) -> "Sample":
        return self if device == self.device else Sample(self.shape, device, self.count)

    @functools.cached_property
    def source(self) -> Tensor:
        return self.first % self.count


class _ProbeMask(OurMask):
    """Its attention treats each row alone, and notes what it was given."""

    def __init__(self, original: object, passed: frozenset[str], seen: list[Tensor]) -> None:
        super().__init__(original, passed)
        self.seen = seen

    def compute(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        self.seen += (x.transpose(1, 2).clone() for x in (q, k, v))
        return (q * (k + v).mean((1, 3), keepdim=True).cos()).transpose(1, 2).contiguous()


def _rows_at(x: Tensor, rows: Tensor) -> Tensor:
    """From the sample's [1, count, ...], which `rows` goes through again and again."""
    rows = rows.to(x.device) % x.shape[1]
    return map_rows(x.detach(), 2, lambda part: part[0, rows])


class Trials:
    """The `forward` of a module, with the arguments that the model gave it."""

    def __init__(self, forward: Code, arguments: PackedArguments, binder: MaskBinder, passed: frozenset[str]) -> None:
        self.forward = forward
        self.arguments = arguments
        self.binder = binder
        self.passed = passed
        self._on_sample: Any = None

    def _call(self, arguments: PackedArguments, seen: list[Tensor], operands: Operands | None = None) -> Any:
        call = self.binder.bind(self.forward, arguments, lambda original, _: _ProbeMask(original, self.passed, seen))
        try:
            with operands or nullcontext():
                has_written, result = writes_to(*call)
        except MaskRead as error:
            raise OwnAttention(str(error)) from None
        if has_written:
            raise NeedsParts("it writes to a list or a dict among its arguments")
        return result

    def on_sample(self) -> Any:
        """The module's result for the sample's rows. A trial has mostly computed that already."""
        return self._call(self.arguments, []) if self._on_sample is None else self._on_sample

    def _keep_if_whole(self, rows: Tensor, result: Any) -> None:
        """Keeps a trial's result, in the sample's order, if its `rows` [batch, seq] hold all of the sample."""
        count = self.arguments.packing.count
        numbers = torch.arange(rows.numel(), device=rows.device)
        places = rows.new_full((count,), -1).scatter_reduce(0, rows.flatten() % count, numbers, "amax")
        if (places < 0).any():
            return

        def in_order(x: Tensor) -> Tensor:
            by_token = output_rows(x.detach(), tuple(rows.shape))
            picked = map_rows(by_token, 2, lambda part: part.flatten(0, 1)[None, places.to(part.device)])
            return picked if by_token.dim() == x.dim() else picked[0]

        self._on_sample = pytree.tree_map_only(Tensor, in_order, result)

    def __call__(self, index: Tensor) -> TrialResult:
        leaves = list(self.arguments.leaves)
        places = [place for place, axis in enumerate(self.arguments.axes) if axis is not None]
        for place in places:
            is_table = self.arguments.axes[place] == 0
            leaves[place] = _rows_at(leaves[place], index[int(is_table)])
        hidden = leaves[places[0]].requires_grad_(torch.is_grad_enabled())
        leaves[places[0]] = hidden.clone()  # which the module may write to
        seen: list[Tensor] = []
        operands = Operands(index.shape[1:])
        result = self._call(self.arguments._replace(leaves=leaves), seen, operands)
        if self._on_sample is None:
            self._keep_if_whole(index[0], result)
        return TrialResult(hidden, tensors_in(result), seen, operands.found)
