"""Copies some rows of a batch, by Triton's kernel where that has proven right, and else by PyTorch."""

from dataclasses import dataclass

from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.proofs.trial import Trial, relative_error, worst
from centrifuge._runtime.proofs.variant import Variant


def by_triton(x: Tensor, index: Tensor) -> Tensor:
    """A negative index gives a row of zeros."""
    from centrifuge.kernels.training import _rows

    return _rows.gather(x, index)


@dataclass(frozen=True)
class GatherVariant(Variant):
    """Its one back end is Triton's."""

    kernel = "row gather"

    row: tuple[int, ...]  # a row's shape

    @property
    def head_size(self) -> None:
        return None

    def error(self, backend: str, trial: Trial) -> float:
        """With whole vectors, and with rows that are strided."""
        batch, seq = 2, 5
        index = trial.tensor([9, -1, 0, 4, 4, 5, 7])
        whole = trial.randn(batch, seq, *self.row, dtype=self.dtype)
        want = whole.flatten(0, 1)[index]
        want[index < 0] = 0
        strided = whole.transpose(0, -1).contiguous().transpose(0, -1)
        return worst(relative_error(trial.run(by_triton, x, index), want) for x in (whole, strided))


def takes_triton(x: Tensor, backend: str) -> bool:
    wanted = backends.native_to(x.device) if backend == "auto" else backend
    if wanted != "triton" or not (x.numel() and 2 < x.dim() <= 4 and x.is_floating_point() and x.itemsize > 1):
        return False
    return backends.choose(backend, x.device, GatherVariant(x.dtype, tuple(x.shape[2:]))) == "triton"


def gather(x: Tensor, index: Tensor, backend: str) -> Tensor:
    """A contiguous copy of the rows `index` of x [batch, seq, ...], counted through the whole batch."""
    if takes_triton(x, backend):
        return by_triton(x, index)
    batch, seq = x.shape[:2]
    if batch == 1 or x.stride(0) == seq * x.stride(1):
        return x.flatten(0, 1).index_select(0, index)
    return x[index // seq, index % seq].contiguous()
