"""A prefix is computed twice, and must draw the same dropout both times."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._runtime import private
from centrifuge._training.packing.rows import Subset
from centrifuge._training.prefixes.plan import Node
from centrifuge._training.prefixes.split import CannotShare, Split


class SeededDropout(TorchFunctionMode):
    """Dropout for a layer on a `subset`. The rows of each of the `nodes` draw from a generator of their own."""

    def __init__(self, split: Split, subset: Subset, nodes: list[Node], layer: int) -> None:
        super().__init__()
        self.split, self.subset, self.nodes, self.layer, self.calls = split, subset, nodes, layer, 0

    def run(self, code: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.calls = 0
        with self:
            return code(*args, **kwargs)

    def _noise(self, x: Tensor, p: float) -> Tensor:
        if private.is_checkpointed_since(SeededDropout.run):
            raise CannotShare("a checkpoint inside a layer would draw its dropout anew")
        self.calls += 1
        noise, among = torch.ones_like(x), self.subset.rows.to(x.device)
        noise = noise if self.subset is self.split.new else F.dropout(noise, p)
        for node in self.nodes:
            seed = hash((self.split.cache.seed, node.number, self.layer, self.calls))
            generator = torch.Generator(x.device).manual_seed(seed)
            kept = torch.rand(node.length, *x.shape[2:], generator=generator, device=x.device) >= p
            rows = torch.searchsorted(among, torch.from_numpy(self.split.rows[node]).to(x.device))
            noise[0, rows] = kept.to(x.dtype) / (1 - p)
        return noise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (F.dropout, torch.native_dropout) or args[0].shape[:2] != (1, self.subset.count):
            return func(*args, **kwargs)
        x, p, trains = (args[0], kwargs["p"], kwargs["training"]) if func is F.dropout else args
        if not (trains and 0 < p < 1):
            return func(*args, **kwargs)
        noise = self._noise(x, p)
        if func is torch.native_dropout:  # which the replay calls on a GPU
            return x * noise, noise != 0
        return x.mul_(noise) if kwargs["inplace"] else x * noise
