"""A prefix is computed twice, and must draw the same dropout both times."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._runtime import private
from centrifuge._training.layers.unit import Code
from centrifuge._training.packing.rows import Packing, Subset
from centrifuge._training.prefixes.plan import Node
from centrifuge._training.prefixes.split import CannotShare, Split


def _saving() -> tuple[bool, object]:
    """A checkpoint changes one of these: whether there is a graph, or the hook that saves for it."""
    return torch.is_grad_enabled(), private.saving_hook()


class SeededDropout(TorchFunctionMode):
    """Dropout for a layer on these `rows`. Those of each of the `nodes` draw from a generator of their own."""

    def __init__(self, split: Split, rows: Packing, nodes: list[Node], layer: int, sees_checkpoints: bool) -> None:
        super().__init__()
        self.split = split
        self.rows = rows
        self.nodes = nodes
        self.layer = layer
        self._sees_checkpoints = sees_checkpoints  # and refuses one that starts inside its `run`
        self._saving = _saving()
        self._calls = 0

    def run(self, code: Code, /, *args: Any, **kwargs: Any) -> Any:
        self._calls = 0
        self._saving = _saving()
        with self:
            return code(*args, **kwargs)

    def _noise(self, x: Tensor, p: float) -> Tensor:
        if self._sees_checkpoints and _saving() != self._saving:
            raise CannotShare("a checkpoint inside a layer would draw its dropout anew")
        self._calls += 1
        subset = self.rows.unsliced
        assert isinstance(subset, Subset)
        noise = x.new_ones(1, subset.count, *x.shape[2:])
        if subset is not self.split.new:  # it has rows of no prefix too
            noise = F.dropout(noise, p)
        among = subset.rows.to(x.device)
        for node in self.nodes:
            seed = hash((self.split.cache.seed, node.number, self.layer, self._calls))
            generator = torch.Generator(x.device).manual_seed(seed)
            kept = torch.rand(node.length, *x.shape[2:], generator=generator, device=x.device) >= p
            rows = torch.searchsorted(among, self.split.rows[node].to(x.device))
            noise[0, rows] = kept.to(x.dtype) / (1 - p)
        return noise if subset is self.rows else self.rows.own_rows(noise).clone()  # or a view would keep all

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (F.dropout, torch.native_dropout) or args[0].shape[:2] != (1, self.rows.count):
            return func(*args, **kwargs)
        x, p, trains = (args[0], kwargs["p"], kwargs["training"]) if func is F.dropout else args
        if not (trains and 0 < p < 1):
            return func(*args, **kwargs)
        noise = self._noise(x, p)
        if func is torch.native_dropout:  # which returns its mask too
            return x * noise, noise != 0
        return x.mul_(noise) if kwargs["inplace"] else x * noise
