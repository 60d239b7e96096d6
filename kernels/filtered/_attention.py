"""Launches the attention kernels. Arguments are as in `reference._spans`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from centrifuge.kernels.filtered._attention_backward import attention_dkdv, attention_dq
from centrifuge.kernels.filtered._attention_forward import attention_forward

_ENOUGH_PROGRAMS = 1024  # several waves on the largest GPUs, which evens out the causal triangle


class _Tiling(NamedTuple):
    ROWS: int
    STEP: int
    num_warps: int
    num_stages: int


# The forward, dq and dkdv tilings of 16-bit inputs, by padded head size. They are fixed, not
# autotuned, as the number of kept rows changes with every step. wgmma needs 64 rows for every four
# warps. The other table fits the 99 KiB of shared memory of sm_86 and sm_89.
_HOPPER = {
    64: (_Tiling(128, 64, 8, 3), _Tiling(128, 64, 8, 3), _Tiling(128, 64, 8, 3)),
    128: (_Tiling(128, 64, 8, 3), _Tiling(128, 32, 8, 3), _Tiling(128, 32, 8, 3)),
    256: (_Tiling(128, 32, 8, 2), _Tiling(64, 32, 8, 2), _Tiling(64, 32, 8, 2)),
}
_OTHERS = {
    64: (_Tiling(128, 64, 8, 3), _Tiling(128, 32, 8, 3), _Tiling(128, 32, 8, 3)),
    128: (_Tiling(64, 32, 4, 3), _Tiling(64, 32, 8, 2), _Tiling(64, 32, 8, 2)),
    256: (_Tiling(64, 32, 8, 2), _Tiling(32, 32, 8, 2), _Tiling(32, 32, 8, 2)),
}


def _options(q: Tensor, k: Tensor, softcap: float | None) -> list[dict[str, Any]]:
    """The constants of the forward, dq and dkdv kernels, for the current device."""
    padded = max(16, triton.next_power_of_2(q.shape[2]))
    hopper = triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == 90
    tilings = (_HOPPER if hopper else _OTHERS)[max(64, padded)]
    if q.dtype == torch.float32:
        tilings = (_Tiling(32 if padded <= 64 else 16, 16, 8, 1),) * 3
    shared = {
        "HEADS": q.shape[1],
        "KV_HEADS": k.shape[1],
        "DIM": q.shape[2],
        "PADDED": padded,
        "CAPPED": softcap is not None,
        "PRECISION": "ieee",  # plain TF32 would cost fp32 inputs 13 bits; 16-bit inputs ignore this
    }
    return [shared | tiling._asdict() for tiling in tilings]


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    queries, heads, _ = q.shape
    out, lse = torch.empty_like(q), q.new_empty(queries, heads, dtype=torch.float32)
    with torch.cuda.device_of(q):
        options = _options(q, k, softcap)[0]
        grid = (triton.cdiv(queries, options["ROWS"]) * heads,)
        attention_forward[grid](q, k, v, out, lse, spans, queries, float(scale), float(softcap or 0), **options)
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
) -> tuple[Tensor, Tensor, Tensor]:
    (queries, heads, dim), kv_heads = q.shape, k.shape[1]
    scalars = queries, float(scale), float(softcap or 0)
    lse = lse.T.contiguous()
    dq, delta = torch.empty_like(q), torch.empty_like(lse)
    with torch.cuda.device_of(q):
        _, dq_options, dkdv_options = _options(q, k, softcap)
        grid = (triton.cdiv(queries, dq_options["ROWS"]) * heads,)
        attention_dq[grid](q, k, v, out, dout, lse, delta, dq, spans, *scalars, **dq_options)

        # A key is seen from the first query whose span ends after it, to the last whose span starts by it.
        key = torch.arange(queries, dtype=torch.int32, device=q.device).repeat(2, 1)
        seen_by = torch.searchsorted(spans[:2].flip(0), key, right=True, out_int32=True)
        tiles = triton.cdiv(queries, dkdv_options["ROWS"])
        parts = _parts(tiles, heads, kv_heads)
        dk, dv = dkdv = q.new_empty(2, queries, parts, dim, dtype=q.dtype if parts == kv_heads else torch.float32)
        attention_dkdv[(tiles * parts,)](q, k, v, dout, lse, delta, dk, dv, seen_by, *scalars, parts, **dkdv_options)
    if parts > kv_heads:
        dk, dv = dkdv.unflatten(2, (kv_heads, -1)).sum(3).to(q.dtype)
    return dq, dk, dv
