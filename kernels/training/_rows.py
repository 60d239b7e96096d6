"""Row gather. With an inverse index it is also the scatter, which then needs no zero fill."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from centrifuge.kernels._launcher import Launcher, ceil_div, power_of_2

_ELEMENTS_PER_PROGRAM = 4096


@triton.jit(do_not_specialize=["count", "seq", "batch_stride", "row_stride", "head_stride", "dim_stride"])
def gather_rows(
    source: tl.tensor,
    index: tl.tensor,
    target: tl.tensor,
    count: tl.int64,
    seq: tl.int64,
    batch_stride: tl.int64,
    row_stride: tl.int64,
    head_stride: tl.int64,
    dim_stride: tl.int64,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """target[i] = source[index[i] // seq, index[i] % seq], or zeros where index[i] < 0.

    source is [batch, seq, WIDTH // DIM, DIM] with any strides; target is [count, WIDTH]. Strides count vectors of
    VECTOR elements that lie side by side, which tells the compiler that it may load them whole, at any length.
    Narrow rows share a program, so that each program moves about the same number of bytes.
    """
    program = tl.program_id(0).to(tl.int64)
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = program // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    token = tl.load(index + row, mask=row < count, other=-1)
    inside = (column < WIDTH)[None, :]
    start = (token // seq * batch_stride + token % seq * row_stride) * VECTOR
    within = column % DIM if VECTOR > 1 else (column % DIM).to(tl.int64) * dim_stride
    offset = (column // DIM).to(tl.int64) * head_stride * VECTOR + within
    offset = tl.max_contiguous(tl.multiple_of(offset, VECTOR), VECTOR)
    values = tl.load(source + start[:, None] + offset[None, :], mask=(token >= 0)[:, None] & inside, other=0)
    tl.store(target + row[:, None] * WIDTH + column[None, :], values, mask=(row < count)[:, None] & inside)


@functools.cache
def _launcher(width: int, dim: int, vector: int) -> Launcher:
    columns = min(power_of_2(width), 1024)
    rows = _ELEMENTS_PER_PROGRAM // max(columns, 32)
    return Launcher(gather_rows, WIDTH=width, DIM=dim, VECTOR=vector, ROWS=rows, COLUMNS=columns)


def gather(x: Tensor, index: Tensor) -> Tensor:
    """The rows `index` (int64) of x [batch, seq, dim] or [batch, seq, heads, dim]."""
    count, shape = index.shape[0], x.shape
    out = x.new_empty(count, *shape[2:])
    if not out.numel():
        return out
    *strides, dim_stride = (stride if size > 1 else 0 for size, stride in zip(shape, x.stride(), strict=True))
    strides += [0] * (3 - len(strides))
    vector = 16 // x.itemsize
    if dim_stride != 1 or (shape[-1] | strides[0] | strides[1] | strides[2]) % vector:
        vector = 1
    launch = _launcher(shape[2:].numel(), shape[-1], vector)
    programs = ceil_div(count, launch.options["ROWS"]) * ceil_div(launch.options["WIDTH"], launch.options["COLUMNS"])
    launch(programs, (x, index, out), count, shape[1], *(stride // vector for stride in strides), dim_stride)
    return out
