"""Launches the attention kernels. Arguments are as in centrifuge/_training/ops/spans_reference.py."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from centrifuge.kernels import _tuning
from centrifuge.kernels._launcher import Launcher, Tiling, ceil_div, dot_precision, is_hopper, launcher, power_of_2
from centrifuge.kernels.training._attention_backward import attention_dkdv, attention_dq
from centrifuge.kernels.training._attention_forward import attention_forward

_ENOUGH_PROGRAMS = 1024  # several waves on the largest GPUs, which evens out the causal triangle


# The forward, dq and dkdv tilings of 16-bit inputs, by padded head size. They come from a table, not
# an autotuner, as the number of kept rows changes with every step. wgmma needs 64 rows for every four
# warps. The other table fits the 99 KiB of shared memory of sm_86 and sm_89.
_HOPPER = {
    64: (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
    128: (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
    256: (Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2), Tiling(64, 32, 8, 2)),
}
_OTHERS = {
    64: (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
    128: (Tiling(64, 32, 4, 3), Tiling(64, 32, 8, 2), Tiling(64, 32, 8, 2)),
    256: (Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2)),
}


_KERNELS = {"forward": attention_forward, "dq": attention_dq, "dkdv": attention_dkdv}
_seen_by = WeakIdKeyDictionary()  # of the spans, which a step's layers share


def tiling(name: str, padded: int, device: torch.device) -> Tiling:
    """Of 16-bit inputs."""
    default = (_HOPPER if is_hopper(device) else _OTHERS)[max(64, padded)][list(_KERNELS).index(name)]
    return _tuning.setting(device, f"attention.{name}.{padded}", default)


def _launcher(name: str, q: Tensor, k: Tensor, softcap: float | None) -> Launcher:
    (_, heads, dim), precision = q.shape, dot_precision(q.dtype)
    padded = power_of_2(dim, 16)
    if q.dtype != torch.float32:
        tiles = tiling(name, padded, q.device)
    elif precision == "tf32" and padded <= 128:
        tiles = Tiling(64, 32, 4, 2) if padded <= 64 and is_hopper(q.device) else Tiling(64, 16, 8, 2)
    else:
        tiles = Tiling(32 if padded <= 64 else 16, 16, 8, 1)
    shape = {"HEADS": heads, "KV_HEADS": k.shape[1], "DIM": dim, "PADDED": padded, "CAPPED": softcap is not None}
    # Left to itself, the assembler may spill dK and dV's kernel to fit more programs on a multiprocessor.
    registers = {"maxnreg": min(255, 2048 // tiles.num_warps)} if name == "dkdv" else {}
    return launcher(_KERNELS[name], **shape, PRECISION=precision, **tiles._asdict(), **registers)


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    (queries, heads, _), launch = q.shape, _launcher("forward", q, k, softcap)
    out, lse = torch.empty_like(q), q.new_empty(queries, heads, dtype=torch.float32)
    programs = ceil_div(queries, launch.options["ROWS"]) * heads
    launch(programs, (q, k, v, out, lse, spans), queries, float(scale), float(softcap or 0))
    return out, lse


def _parts(tiles: int, heads: int, kv_heads: int) -> int:
    """The fewest equal shares of the query heads that make enough programs."""
    shares = (parts for parts in range(kv_heads, heads, kv_heads) if heads % parts == 0)
    return next((parts for parts in shares if parts * tiles >= _ENOUGH_PROGRAMS), heads)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Tensor,
    scale: float,
    softcap: float | None,
    kept: int,
) -> tuple[Tensor, Tensor, Tensor]:
    (queries, heads, dim), kv_heads = q.shape, k.shape[1]
    scalars = queries, float(scale), float(softcap or 0)
    dq, statistics = torch.empty_like(q), lse.new_empty(heads, 2, 16 * ceil_div(queries, 16))
    launch = _launcher("dq", q, k, softcap)
    launch(
        ceil_div(queries, launch.options["ROWS"]) * heads, (q, k, v, out, dout, lse, statistics, dq, spans), *scalars
    )

    if (seen_by := _seen_by.get(spans)) is None:
        # A key is seen from the first query whose span ends after it, to the last whose span starts by it.
        key = torch.arange(kept, dtype=torch.int32, device=q.device).repeat(2, 1)
        seen_by = _seen_by[spans] = torch.searchsorted(spans[:2].flip(0), key, right=True, out_int32=True)
    launch = _launcher("dkdv", q, k, softcap)
    tiles = ceil_div(kept, launch.options["ROWS"])
    parts = _parts(tiles, heads, kv_heads)
    # Whether a group is split depends on the length, and the kernel's variant must not.
    dkdv = q.new_empty(2, kept, parts, dim, dtype=torch.float32 if heads > kv_heads else q.dtype)
    launch(tiles * parts, (q, k, v, dout, statistics, dkdv, seen_by), *scalars, parts, kept)
    if parts > kv_heads:
        dkdv = dkdv.view(2, kept, kv_heads, -1, dim).sum(3)
    dk, dv = dkdv.to(q.dtype).unbind()
    return dq, dk, dv
