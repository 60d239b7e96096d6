"""What cutting costs and saves on a device. The unit is one row's forward and backward through the decoder."""

from typing import NamedTuple

import torch
from torch import nn

from centrifuge._training.cuts.sequences import Sequence
from centrifuge._training.layers.survey import Structure
from centrifuge._training.prefixes.finder import distinct_length

FILL = 0.3  # a forward alone, as a share of a forward and a backward
_BETWEEN_PARTS = 0.25  # the share of a layer in parts that runs on every row of the batch, such as its recurrence
_PATCHES_PER_TOKEN = 4  # that a tower reads

# On a CPU, a call reads and writes all weights and gradients once more. That takes about as long as so many rows.
_CPU_CALL = 64
# On a GPU, the host's time to launch a layer's kernels mostly counts for more. These three are estimates.
_GPU_CALL = 256
_LAUNCH_SECONDS = 2e-3  # for one layer's forward and backward
_FLOPS_PER_MULTIPROCESSOR = 2.5e12


class Costs(NamedTuple):
    call: float  # of one more call of the backbone
    tower: float  # of the tower, for each placeholder token


def _weights(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def call_cost(device: torch.device, weights_per_layer: float) -> float:
    if device.type != "cuda":
        return _CPU_CALL
    flops = torch.cuda.get_device_properties(device).multi_processor_count * _FLOPS_PER_MULTIPROCESSOR
    return max(_GPU_CALL, _LAUNCH_SECONDS * flops / (6 * weights_per_layer))


def costs_of(structure: Structure, device: torch.device) -> Costs:
    in_layers = max(sum(_weights(unit.module) for unit in structure.layers), 1)
    in_towers = _weights(structure.modules[0]) - _weights(structure.decoder)
    return Costs(call_cost(device, in_layers / len(structure.layers)), _PATCHES_PER_TOKEN * in_towers / in_layers)


class Uncut(NamedTuple):
    """What a pass saves if it is not cut."""

    shares_copies: bool  # which it does not while a tower trains
    runs_in_parts: bool

    def cost(self, sequences: list[Sequence], keys: list[bytes], costs: Costs) -> float:
        rows: float = sum(each.length for each in sequences)
        if self.shares_copies:
            rows -= sum(each.real for each in sequences) - distinct_length(keys)
        if self.runs_in_parts:
            rows += _BETWEEN_PARTS * (sum(each.room for each in sequences) - rows)
        return rows + costs.call + costs.tower * sum(each.placeholders for each in sequences)
