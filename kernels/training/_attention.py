"""Launches the attention kernels. Arguments are as in centrifuge/_training/ops/spans_reference.py."""

from typing import Any

import torch
from torch import Tensor

from centrifuge.kernels import _tuning
from centrifuge.kernels._derived import derived
from centrifuge.kernels._launcher import Family, Launcher, Tiling, ceil_div, dot_precision, family, launcher, power_of_2
from centrifuge.kernels.training._attention_backward import attention_dkdv, attention_dq
from centrifuge.kernels.training._attention_forward import attention_forward
from centrifuge.kernels.training._tile_masks import tile_masks

_ENOUGH_PROGRAMS = 1024  # several waves on the largest GPUs, which evens out the causal triangle

# The forward, dq and dkdv tilings of 16-bit inputs, by padded head size. They come from a table, not
# an autotuner, as the number of kept rows changes with every step.
_TILINGS = {
    Family.HOPPER: {
        64: (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
        128: (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
        256: (Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2), Tiling(64, 32, 8, 2)),
        512: (Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(16, 32, 8, 2)),
    },
    Family.BLACKWELL: {
        64: (Tiling(128, 128, 8, 3), Tiling(128, 128, 8, 2), Tiling(128, 64, 8, 3)),
        128: (Tiling(128, 64, 8, 4), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2)),
        256: (Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2), Tiling(32, 32, 8, 2)),
        512: (Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(16, 32, 8, 2)),
    },
    Family.OTHER: {
        64: (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
        128: (Tiling(64, 32, 4, 3), Tiling(64, 32, 8, 2), Tiling(64, 32, 8, 2)),
        256: (Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2)),
        512: (Tiling(32, 16, 8, 2), Tiling(16, 16, 8, 2), Tiling(16, 16, 8, 2)),
    },
}
_KERNELS = {"forward": attention_forward, "dq": attention_dq, "dkdv": attention_dkdv}


def tiling(name: str, padded: int, device: torch.device) -> Tiling:
    """The kernel's tile sizes for 16-bit inputs."""
    default = _TILINGS[family(device)][max(64, padded)][list(_KERNELS).index(name)]
    return _tuning.setting(device, f"attention.{name}.{padded}", default)


def _launcher(name: str, q: Tensor, k: Tensor, softcap: float | None) -> Launcher:
    (_, heads, dim), precision = q.shape, dot_precision(q.dtype)
    padded = power_of_2(dim, 16)
    if q.dtype != torch.float32:
        tiles = tiling(name, padded, q.device)
    elif precision == "tf32" and padded <= 128:
        tiles = Tiling(64, 32, 4, 2) if padded <= 64 and family(q.device) is Family.HOPPER else Tiling(64, 16, 8, 2)
    else:
        tiles = Tiling(32 if padded <= 64 else 16, 16, 8, 1)
    shape = {"HEADS": heads, "KV_HEADS": k.shape[1], "DIM": dim, "PADDED": padded, "CAPPED": softcap is not None}
    # Left to itself, the assembler may spill dK and dV's kernel to fit more programs on a multiprocessor.
    registers = {"maxnreg": min(255, 2048 // tiles.num_warps)} if name == "dkdv" else {}
    return launcher(_KERNELS[name], **shape, PRECISION=precision, **tiles._asdict(), **registers)


def _tile_lists(spans: Any, queries: int, keys: int, by_key: bool) -> Tensor:
    """The `Lists` of `_tiles.py`, for tiles of so many queries and keys. Nothing waits for the device."""
    some, whole = tile_masks(spans, queries, keys)
    some, whole = (some.T, whole.T) if by_key else (some, whole)
    order = (some.byte() + whole).argsort(dim=1, descending=True, stable=True)
    return torch.cat([x.int() for x in (whole.sum(1, keepdim=True), some.sum(1, keepdim=True), order)], 1)


def _mask(spans: Any, launch: Launcher, by_key: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    rows, step = launch.options["ROWS"], launch.options["STEP"]
    tiles = (step, rows, True) if by_key else (rows, step, False)
    return spans.bounds, spans.ends, derived(spans.bounds, tiles, lambda: _tile_lists(spans, *tiles))


def forward(q: Tensor, k: Tensor, v: Tensor, spans: Any, scale: float, softcap: float | None) -> tuple[Tensor, Tensor]:
    (queries, heads, _), launch = q.shape, _launcher("forward", q, k, softcap)
    out, lse = torch.empty_like(q), q.new_empty(queries, heads, dtype=torch.float32)
    programs = ceil_div(queries, launch.options["ROWS"]) * heads
    launch(programs, (q, k, v, out, lse, *_mask(spans, launch)), queries, len(k), float(scale), float(softcap or 0))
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
    spans: Any,
    scale: float,
    softcap: float | None,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    (queries, heads, dim), kv_heads, scalars = q.shape, k.shape[1], (float(scale), float(softcap or 0))
    dq, statistics = torch.empty_like(q), lse.new_empty(heads, 2, 16 * ceil_div(queries, 16))
    launch = _launcher("dq", q, k, softcap)
    programs = ceil_div(queries, launch.options["ROWS"]) * heads
    launch(programs, (q, k, v, out, dout, lse, statistics, dq, *_mask(spans, launch)), queries, len(k), *scalars)

    if kept is not None:
        k, v, spans = (
            k.index_select(0, kept),
            v.index_select(0, kept),
            derived(spans.bounds, "kept", lambda: spans.of_keys(kept)),
        )
    launch = _launcher("dkdv", q, k, softcap)
    tiles = ceil_div(len(k), launch.options["ROWS"])
    parts = _parts(tiles, heads, kv_heads)
    # Whether a group is split depends on the length, and the kernel's variant must not.
    dkdv = q.new_empty(2, len(k), parts, dim, dtype=torch.float32 if heads > kv_heads else q.dtype)
    launch(
        tiles * parts, (q, k, v, dout, statistics, dkdv, *_mask(spans, launch, True)), queries, len(k), *scalars, parts
    )
    if parts > kv_heads:
        dkdv = dkdv.view(2, len(k), kv_heads, -1, dim).sum(3)
    dk, dv = (x.to(q.dtype, copy=True) for x in dkdv)  # an op's results may not share memory
    return dq, dk, dv
