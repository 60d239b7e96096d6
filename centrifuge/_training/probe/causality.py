"""Checks a layer that mixes tokens by its own means: the first half of a sequence must depend on no other row."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._runtime.rollback import Rollback
from centrifuge._training.packing.arguments import output_rows, rows_first
from centrifuge._training.packing.layout import Layout
from centrifuge._training.probe.conditions import FP8_TOLERANCE, has_fp8_classes, isolated, perturbed

NOT_CAUSAL = "it lets a token see later ones, or other sequences, outside transformers' AttentionInterface"


class MixerFindings(NamedTuple):
    is_causal: bool
    keeps_statistics: bool


def _rounding_unit(x: Tensor) -> float:
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    return max(torch.finfo(dtype).eps, 1e-6)


@torch.no_grad()
def check_mixer(
    layer: Callable[[Tensor], Tensor], modules: list[nn.Module], hidden: Tensor, batch_axis: int, layout: Layout
) -> MixerFindings:
    """The other rows are replaced by copies of one row, which would also fill an expert that has a capacity."""
    x = rows_first(hidden, batch_axis)
    mask = layout.visibility.key_mask
    eps = _rounding_unit(x)
    bound = FP8_TOLERANCE if has_fp8_classes(modules) else max(4 * eps, 1e-4)
    has_written: list[bool] = []

    def result_of(rows: Tensor) -> Tensor:
        with isolated(x.device), Rollback(modules) as before:
            out = layer(rows.movedim((0, 1), (batch_axis, batch_axis + 1)))
            has_written.append(before.has_written())
        return output_rows(rows_first(out, batch_axis), layout.shape)

    def is_causal_in(sequence: int, whole: Tensor) -> bool:
        real = x.new_ones(x.shape[1], dtype=torch.bool) if mask is None else mask[sequence].to(x.device)
        early = real.cumsum(0) <= real.sum() // 2
        changed = x[sequence, real.long().argmax()].expand_as(x).clone()
        changed[sequence, early] = x[sequence, early]
        want, got, given = (each[sequence, early & real].float() for each in (whole, result_of(changed), x))
        branch = want - given if want.shape == given.shape else want  # the residual stream would hide it
        return not (got - want).norm() > bound * branch.norm() + eps * want.norm()

    with perturbed(modules):
        whole = result_of(x.clone())
        verdicts = [is_causal_in(sequence, whole) for sequence in (0, len(x) - 1)]
    return MixerFindings(all(verdicts), any(has_written))
