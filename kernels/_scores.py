"""Device functions that all attention kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def scores(products: tl.tensor, scale: float, softcap: float, CAPPED: tl.constexpr) -> tuple:
    """The scores times log2(e), and the cap's slope."""
    if CAPPED:
        squashed = 1 - 2 / (tl.exp2(tl.minimum(products * (2 * LOG2_E * scale / softcap), 60.0)) + 1)
        return squashed * (softcap * LOG2_E), 1 - squashed * squashed
    else:
        return products * (scale * LOG2_E), 1.0
