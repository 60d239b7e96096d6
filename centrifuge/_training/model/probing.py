"""Tries a unit on other rows than a call's, before it is trusted with packed ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from centrifuge._hf.masks import MaskRead
from centrifuge._runtime import private
from centrifuge._runtime.sharding import map_rows
from centrifuge._runtime.swapping import swapped
from centrifuge._training.model import stacks
from centrifuge._training.model.attention import OwnAttention, ProbeMask
from centrifuge._training.model.units import Code, Restart, Unit
from centrifuge._training.packing import probe
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, Unsupported, tensors_in, writes_to
from centrifuge._training.packing.packer import Packed

if TYPE_CHECKING:
    from centrifuge._training.model.running import Running

_IN_STEP = 2**14  # rows, for a layer that each rank must call as often as the others
_LARGEST_CROWD = 2**15  # rows. An expert with a fixed capacity above this is taken to have none


class TooLong(NotRowWise):
    """Raised for a layer that passed the probe on fewer rows."""


@contextmanager
def alone(now: "Running", chain: list[nn.Module], modules: list[nn.Module]) -> Iterator[None]:
    """Lets a layer run with whole weights, and no collector or checkpoint.

    One around a plain model's SDPA must fail the probe.
    """
    collector = private.output_collector()
    with ExitStack() as stack:
        stack.callback(collector.reset, collector.set(None))
        stack.enter_context(swapped(vars(now), "is_inside", True))
        stack.enter_context(stacks.unsharded([*chain[:-1], *modules]))
        stack.enter_context(swapped(vars(modules[0]), "gradient_checkpointing", False))
        if now.config is not None or now.step.filters:
            stack.enter_context(stacks.without_checkpoints(stacks.checkpoints_among(modules)))
        yield


def _traits(modules: list[nn.Module], packed: Packed, filters: bool) -> Any:
    own = [(m.training, id(vars(m).get("forward")), vars(m).get("is_causal")) for m in modules]
    others = [
        (len(x) == 1, x.dim())
        for x, axis in zip(packed.leaves, packed.axes, strict=True)
        if axis is None and isinstance(x, Tensor) and x.dim()
    ]
    return filters, *own, *packed.axes, *others


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _give_every_row(now: "Running", unit: Unit, reason: probe.NeedsEveryRow) -> NoReturn:
    """Starts the pass again as the stock model's. A filtered one can give a record its rows, by computing padding."""
    layer = now.layer or next(iter(now.surveys))
    layer.refusal = f"Centrifuge cannot pack {unit.name}: {reason}."
    if now.step.filters and not isinstance(reason, probe.KeepsStatistics):
        raise Unsupported(f"{layer.refusal} Patch with drop=0.") from None
    if now.step.filters and layer.keeps_statistics:
        raise NeedsParts from None
    layer.keeps_statistics = isinstance(reason, probe.KeepsStatistics)
    raise Restart from None


def check(now: "Running", unit: Unit, modules: list[nn.Module], forward: Code, packed: Packed) -> None:
    """Probes the layer when it is due.

    The length covers every position that a row has, in the batch or among the packed rows.
    """
    longest, schedule = max(packed.packing.count, packed.packing.shape[1], probe.SHORT), unit.schedule
    length, traits = _power_of_two(longest), _traits(modules, packed, now.step.filters)
    # An expert may have room for the packed rows, and none for the batch's.
    crowd = min(_power_of_two(max(packed.packing.shape[0] * packed.packing.shape[1], length)), _LARGEST_CROWD)
    if length >= unit.too_long:
        raise TooLong(f"{unit.name} takes positions from the length of an input this long")
    if not (schedule.is_due(traits, length) or (unit.findings.routes and crowd > unit.largest_crowd)):
        return
    is_new, in_step = traits not in schedule.checked, stacks.gathers_inside(modules)
    if in_step and not schedule.is_due(traits, 0, is_a_call=False):
        return
    tried = _IN_STEP if in_step and is_new else length if is_new or length > schedule.longest else probe.SHORT
    hidden = next(x for x in packed.leaves if isinstance(x, Tensor))

    def trial(index: Tensor) -> tuple[Tensor, list[Tensor]]:
        moved, seen = list[Tensor](), list[Tensor]()

        def move(x: Tensor, axis: int) -> Tensor:
            rows = index[int(axis == 0)].to(x.device) % x.shape[1]
            moved.append(map_rows(x.detach(), 2, lambda part: part[0, rows]))
            return moved[0].requires_grad_(torch.is_grad_enabled()).clone() if len(moved) == 1 else moved[-1]

        code, (args, kwargs) = now.given(packed, forward, ProbeMask, move, seen=seen)
        try:
            has_written, result = writes_to(code, args, kwargs)
        except MaskRead as error:
            raise OwnAttention(str(error)) from None
        if has_written:
            raise NeedsParts
        return moved[0], [*tensors_in(result), *seen]

    if in_step:
        crowd = _IN_STEP if is_new else 0
    elif not is_new and crowd <= unit.largest_crowd:
        crowd = 0
    try:
        with alone(now, unit.chain, modules):
            unit.findings = probe.check(trial, modules, hidden.device, tried, crowd, not in_step)
    except probe.NeedsEveryRow as reason:
        _give_every_row(now, unit, reason)
    except NotRowWise:
        if is_new or tried == probe.SHORT or now.step.filters:
            raise
        unit.too_long = length
        return check(now, unit, modules, forward, packed)
    schedule.passed(traits, length)
    unit.largest_crowd = max(unit.largest_crowd, crowd)
    if unit.findings.uses_fp8:
        now.step.history.note_fp8()


def check_causal(now: "Running", unit: Unit, modules: list[nn.Module], forward: Code, given: Any, axis: int) -> None:
    layout, (leaves, structure) = now.step.layout, private.pytree.tree_flatten(given)
    if (size := (layout.shape[0] > 1, layout.shape[1] > 15)) in unit.causal_at or layout.looks_ahead:
        return
    place = next(i for i, x in enumerate(leaves) if isinstance(x, Tensor))

    def layer(x: Tensor) -> Tensor:
        args, kwargs = structure.unflatten([*leaves[:place], x, *leaves[place + 1 :]])
        return tensors_in(forward(*args, **kwargs))[0]

    try:
        with alone(now, unit.chain, modules), swapped(vars(now), "is_stock", True):
            probe.check_causal(layer, modules, leaves[place], axis, layout)
    except probe.KeepsStatistics as reason:
        if not unit.keeps_statistics:
            _give_every_row(now, unit, reason)
    unit.causal_at.add(size)
