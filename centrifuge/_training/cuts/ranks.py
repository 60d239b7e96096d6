"""Under FSDP each call of a layer is a collective. So ranks whose trees differ must still make the same calls."""

import torch
from torch import nn

from centrifuge._training.cuts.offer import KINDS, Kind
from centrifuge._training.layers import parallelism


class Ranks:
    """Those that share the weights of these modules; mostly this one alone. All must call each method."""

    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        self._modules = modules
        self._device = device
        self.are_several = parallelism.has_ranks_in_common(modules)

    def on_any(self, *flags: bool) -> list[bool]:
        if not self.are_several:
            return list(flags)
        return [*map(bool, parallelism.largest_over_ranks([*map(int, flags)], self._modules, self._device))]

    def idle_calls(self, own: dict[Kind, int]) -> dict[Kind, int]:
        """How many calls of each kind this rank must add to its `own`."""
        counts = [own.get(kind, 0) for kind in KINDS]
        most = parallelism.largest_over_ranks(counts, self._modules, self._device)
        return {kind: wanted - count for kind, wanted, count in zip(KINDS, most, counts, strict=True)}
