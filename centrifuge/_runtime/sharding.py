"""DTensors whose features are split across ranks, and whose rows are all on every rank."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private


def is_sharded(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and needed to make one
    return module is not None and isinstance(x, module.DTensor)


def has_other_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def local(x: Any) -> Tensor:
    return x.to_local() if is_sharded(x) else x


def splits_rows(x: Any) -> bool:
    """Whether the rows of x [batch, seq, ...] are split across ranks."""
    return is_sharded(x) and any(getattr(p, "dim", 2) in (0, 1, -x.dim(), 1 - x.dim()) for p in x.placements)


def map_rows(x: Any, leading: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `function`, which changes only the first `leading` dimensions, to each rank's share."""
    if not is_sharded(x):
        return function(x)
    from torch.distributed.tensor import DTensor, Shard

    part = function(x.to_local())
    shift = part.dim() - x.dim()
    placements = [Shard(p.dim % x.dim() + shift) if p.is_shard() else p for p in x.placements]
    shape = torch.Size((*part.shape[: leading + shift], *x.shape[leading:]))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, x.device_mesh, placements, run_check=False, shape=shape, stride=stride)


def agree(mesh: Any, *tensors: Tensor) -> list[Tensor]:
    """The values that these tensors, all of one shape, have on the mesh's first rank."""
    packed = torch.stack([x.float() for x in tensors])
    for group in mesh.get_all_groups():
        torch.distributed.broadcast(packed, group=group, group_src=0)
    return [new.to(old.dtype) for new, old in zip(packed, tensors, strict=True)]


def is_plain_collective(func: object) -> bool:
    """Whether it is one such as `torch.distributed.all_reduce`. DTensor has collectives of its own."""
    return getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"


def is_collective(func: object) -> bool:
    return is_plain_collective(func) or private.op_name(func) in (private.ALL_REDUCE, private.ALL_GATHER)
