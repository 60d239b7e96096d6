"""The operations in a backward's GEMMs."""

import torch
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


def grouped_flops(a, b, *args, out_shape, **kwargs):
    return 2 * a[0] * a[1] * b[-1]


def backward_flops(loss):
    with FlopCounterMode(display=False, custom_mapping={aten._grouped_mm: grouped_flops}) as counter:
        loss.backward()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(op, 0) for op in (aten.mm, aten.addmm, aten._grouped_mm))
