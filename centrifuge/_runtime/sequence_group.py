"""The ranks of sequence parallelism, and what they send each other.

Each rank has a slice of the rows. All slices are equally long, so the last ones may end in filler.

Every rank computes the whole loss. A rank's gradient is then `size` times the share of its own rows, and the mean over
the ranks is the whole gradient.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import private


def _filled(x: Tensor, count: int) -> Tensor:
    """With rows of zeros at the end, up to `count`."""
    return x if len(x) == count else F.pad(x, (0, 0) * (x.dim() - 1) + (0, count - len(x)))


@dataclass(frozen=True, eq=False)
class SequenceGroup:
    """Rows are a tensor's first axis here. All ranks must call each method that sends anything."""

    group: Any
    name: str
    rank: int
    size: int

    @classmethod
    def of(cls, given: Any) -> Self:
        """From the value of `sequence_parallel`."""
        if dist.is_available() and isinstance(given, dist.DeviceMesh):
            if given.ndim != 1:
                raise ValueError(
                    f"sequence_parallel needs a device mesh with one dimension, and this has {given.ndim}. "
                    'Pass one of them, as in mesh["sp"].'
                )
            given = given.get_group()
        if not (dist.is_available() and isinstance(given, dist.ProcessGroup)):
            raise TypeError(
                "sequence_parallel must be a process group that this rank is in, or a one-dimensional device mesh; "
                f"got {given!r}. For all ranks, pass torch.distributed.group.WORLD."
            )
        private.load_collectives()
        return cls(given, given.group_name, dist.get_rank(given), dist.get_world_size(given))

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A process group ends with its processes. A pickle has None in its place."""
        return type(None), ()

    # Slices.

    def slice_length(self, count: int) -> int:
        return (count + self.size - 1) // self.size

    def own_index(self, count: int, device: torch.device) -> Tensor:
        """This rank's rows among so many. Its filler is the last row again."""
        length = self.slice_length(count)
        return torch.arange(self.rank * length, (self.rank + 1) * length, device=device).clamp(max=count - 1)

    def own_slice(self, x: Tensor) -> Tensor:
        """Its filler is zeros."""
        length = self.slice_length(len(x))
        return _filled(x[self.rank * length : (self.rank + 1) * length], length)

    def _trade(self, parts: Tensor) -> Tensor:
        """Sends part i to rank i. In the result, part i is from rank i. It is differentiable."""
        return private.all_to_all(parts.contiguous(), self.size, self.name)

    def gather(self, x: Tensor, count: int) -> Tensor:
        """All `count` rows, from each rank's slice."""
        return private.all_gather(x.contiguous(), self.size, self.name)[:count]

    def sum_to_slices(self, gradient: Tensor) -> Tensor:
        """The backward of `gather`."""
        length = self.slice_length(len(gradient))
        return private.reduce_scatter(_filled(gradient, self.size * length).contiguous(), self.size, self.name)

    # Around attention, rows are traded for heads.

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor, count: int) -> tuple[Tensor, ...]:
        """From [slice, heads, dim] to [count, this rank's heads, dim], in one exchange."""
        if q.shape[1] % self.size:
            raise NotImplementedError(
                f"sequence_parallel gives each of its {self.size} ranks an equal share of the attention heads, and "
                f"this model has {q.shape[1]}. Use a group whose size divides that."
            )
        copies = self.size // math.gcd(self.size, int(k.shape[1]))  # of each KV head, so that no rank has a part of one
        if copies > 1:
            k = k.repeat_interleave(copies, 1)
            v = v.repeat_interleave(copies, 1)
        by_rank = [x.unflatten(1, (self.size, -1)).transpose(0, 1) for x in (q, k, v)]
        arrived = self._trade(torch.cat(by_rank, 2)).flatten(0, 1)[:count]
        return tuple(arrived.split([x.shape[2] for x in by_rank], 1))

    def to_rows(self, out: Tensor) -> Tensor:
        """Inverse of `to_heads`, for attention's output."""
        length = self.slice_length(len(out))
        by_rank = _filled(out, self.size * length).unflatten(0, (self.size, length))
        return self._trade(by_rank).transpose(0, 1).flatten(1, 2)

    def everyones(self, numbers: Tensor) -> list[list[int]]:
        """Each rank's numbers, on the host."""
        return self.gather(numbers[None], self.size).tolist()
