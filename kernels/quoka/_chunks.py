"""The table of a call's chunks, in one launch. `Plan` in centrifuge/_quoka/planning.py says what it holds."""

import struct
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from centrifuge.kernels._launcher import ceil_div, launcher

# Read by their fields, which centrifuge/_quoka/options.py defines.
Rule: TypeAlias = Any

_ROWS = 64
_NUMBERS = ["rows", "sequences", "queries", "keys", "to_come"]
_NUMBERS += ["chunk", "dense_tail", "least", "break_even", "exact_up_to", "share"]


@triton.jit(do_not_specialize=_NUMBERS)
def list_chunks(
    Chunks: tl.tensor,
    Lengths: tl.tensor,
    rows: tl.int64,
    sequences: tl.int64,
    queries: tl.int64,
    keys: tl.int64,
    to_come: tl.int64,
    chunk: tl.int64,
    dense_tail: tl.int64,
    least: tl.int64,
    break_even: tl.int64,
    exact_up_to: tl.int64,
    share: tl.int64,
    ALIKE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Lengths [4, sequences] has each sequence's queries, keys, tokens to come and shift, unless they are all ALIKE.

    `share` is the bits of a float64. A program walks the sequences, and picks out those of its ROWS rows.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    field = tl.arange(0, 8)[None, :]
    table, first = tl.zeros([ROWS, 8], tl.int64), tl.zeros([], tl.int64)
    for sequence in range(sequences):
        if ALIKE:
            new, total, more = tl.cast(queries, tl.int64), tl.cast(keys, tl.int64), tl.cast(to_come, tl.int64)
            shift = new - total
        else:
            new, total = tl.load(Lengths + sequence), tl.load(Lengths + sequences + sequence)
            more, shift = tl.load(Lengths + 2 * sequences + sequence), tl.load(Lengths + 3 * sequences + sequence)
        sparse = tl.where(new > 1, tl.minimum(tl.maximum(new + more - dense_tail, 0), new), 0)
        part = tl.ceil((total + more).to(tl.float64) * tl.cast(share, tl.int64).to(tl.float64, bitcast=True))
        keep = tl.where((exact_up_to > 0) & (total + more <= exact_up_to), total, tl.maximum(part.to(tl.int64), least))
        for exact in tl.static_range(2):  # two stretches, one that selects and one that does not
            length, done = new - sparse if exact else sparse, (row - first) * chunk
            past = total - new + done + (sparse if exact else 0)
            value = tl.where(field == 3, past if exact else tl.where(past > break_even * keep, keep, past), shift)
            value = tl.where(field == 1, past, tl.where(field == 2, tl.minimum(length - done, chunk), value))
            table = tl.where((done >= 0) & (done < length), tl.where(field == 0, sequence, value), table)
            first += (length + chunk - 1) // chunk
    tl.store(Chunks + row * 5 + field, table.to(tl.int32), mask=(row < rows) & (field < 5))


def chunks(rule: "Rule", rows: int, lengths: Tensor | tuple[int, ...], device: torch.device) -> Tensor:
    """`lengths` is as the kernel's, or else the count of sequences, and the first three of these for all."""
    table, alike = torch.empty(rows, 5, dtype=torch.int32, device=device), isinstance(lengths, tuple)
    (share,) = struct.unpack("q", struct.pack("d", rule.budget if isinstance(rule.budget, float) else 0))
    given, sizes = (table, lengths) if isinstance(lengths, tuple) else (lengths, (lengths.shape[1], 0, 0, 0))
    launch = launcher(list_chunks, ALIKE=alike, ROWS=_ROWS)
    launch(
        ceil_div(rows, _ROWS),
        (table, given),
        rows,
        *sizes,
        rule.chunk,
        rule.dense_tail,
        rule.least,
        rule.break_even,
        rule.exact_up_to,
        share,
    )
    return table
