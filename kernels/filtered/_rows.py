"""Row gather. With an inverse index it is also the scatter, which then needs no zero fill."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_PROGRAM = 4096


@triton.jit
def _gather_rows(
    source: tl.tensor,
    index: tl.tensor,
    target: tl.tensor,
    count: int,
    seq: int,
    batch_stride: int,
    row_stride: int,
    head_stride: int,
    dim_stride: int,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """target[i] = source[index[i] // seq, index[i] % seq], or zeros where index[i] < 0.

    source is [batch, seq, WIDTH // DIM, DIM] with any strides; target is [count, WIDTH].
    Narrow rows share a program, so that each program moves about the same number of bytes.
    """
    program = tl.program_id(0).to(tl.int64)
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = program // across * ROWS + tl.arange(0, ROWS)
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)
    token = tl.load(index + row, mask=row < count, other=-1)
    inside = (column < WIDTH)[None, :]
    start = token // seq * batch_stride + token % seq * row_stride
    offset = column // DIM * head_stride + column % DIM * dim_stride
    values = tl.load(source + start[:, None] + offset[None, :], mask=(token >= 0)[:, None] & inside, other=0.0)
    tl.store(target + row[:, None] * WIDTH + column[None, :], values, mask=(row < count)[:, None] & inside)


def gather(x: Tensor, index: Tensor) -> Tensor:
    """The rows `index` (int64) of x [batch, seq, dim] or [batch, seq, heads, dim]."""
    out = x.new_empty(len(index), *x.shape[2:])
    if not out.numel():
        return out
    x = x if x.dim() == 4 else x[:, :, None]
    width = x.shape[2] * x.shape[3]
    columns = min(triton.next_power_of_2(width), 1024)
    rows = _ELEMENTS_PER_PROGRAM // max(columns, 32)
    grid = (triton.cdiv(len(index), rows) * triton.cdiv(width, columns),)
    with torch.cuda.device_of(x):
        _gather_rows[grid](x, index, out, len(index), x.shape[1], *x.stride(), width, x.shape[3], rows, columns)
    return out
