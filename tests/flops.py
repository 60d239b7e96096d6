"""The operations in GEMMs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

aten = torch.ops.aten


def grouped_flops(a, b, *args, out_shape, **kwargs):
    return 2 * a[0] * a[1] * b[-1]


def backward_flops(loss):
    with FlopCounterMode(display=False, custom_mapping={aten._grouped_mm: grouped_flops}) as counter:
        loss.backward()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(op, 0) for op in (aten.mm, aten.addmm, aten._grouped_mm))


class Work(TorchDispatchMode):
    """Counts all products' operations. Unlike `FlopCounterMode`, it puts no hook on a parameter."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in flop_registry:
            self.total += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result
