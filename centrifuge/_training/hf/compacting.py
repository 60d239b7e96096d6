"""Runs a pass's layers on its packed rows, and says once where it cannot."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from centrifuge._hf.masks import Deferred
from centrifuge._runtime.private import version_of
from centrifuge._training.hf import masks
from centrifuge._training.hf.documents import Documents
from centrifuge._training.ops.packing import Packing, differs
from centrifuge._training.ops.visibility import Visibility
from centrifuge._training.replay.call import Arguments, Forward, as_sequence, by_token, tensors_in, token_axis
from centrifuge._training.replay.segment import Segment
from centrifuge._training.replay.tape import ReplayError
from centrifuge._training.selection import copies
from centrifuge._training.selection.step import Step

FAULTS = RuntimeError, ValueError, LookupError, TypeError, AttributeError
_BOUNDARIES = "cu_seq_lens_q", "cu_seq_lens_k"


def _mark(x: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors only while they hold the same values. Wrappers pass views on."""
    return weakref.ref(x.untyped_storage()), version_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def _is_square(x: Tensor, seq: int) -> bool:
    return x.dim() in (2, 4) and x.shape[-2:] == (seq, seq)


def _has_backward(layer: nn.Module, arguments: Arguments) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in (*arguments.tensors, *layer.parameters()))


class Compactor:
    """Of one pass. `given` is the backbone's own arguments, and `segments` are those of its whole layers.

    With `frozen_encoder`, all other arguments than those by token reach the layers as embeddings with no gradient.
    """

    def __init__(
        self, step: Step, given: tuple[Any, dict[str, Any]], segments: Iterable[Segment], frozen_encoder: bool
    ) -> None:
        self.step, self.layout, self.given, self.segments = step, step.layout, given, list(segments)
        self._frozen_encoder, self.documents = frozen_encoder, Documents()
        self.is_packed = False  # the layer that is running
        self._has_begun = self._has_packed = self._is_trial = False
        self._masks: dict[tuple[int, int], tuple[object, Visibility]] = {}
        self._packed: dict[Visibility, Visibility] = {}
        self._assumed = Visibility()
        self._whole: list[object] = []  # the running layer's arguments that are not gathered
        self._alike: set[tuple[Any, ...]] = set()  # tensors whose copies are known to be equal
        self._gathered: dict[tuple[Any, ...], Tensor] = {}
        self._output: tuple[Any, ...] = ()

    def _say(self, what: str, reason: object) -> None:
        self.step.history.warn_once(
            f"Centrifuge computes {what}, as {reason}. The result is right, but takes longer. To silence this, "
            "patch with compact=False.",
            f"compact: {what}",
        )

    def say_failed(self, what: str, segment: Segment, fault: object) -> None:
        self._say(what, f"{segment.name} fails on fewer ({str(fault).partition('. centrifuge.unpatch')[0]})")

    def _read(self, mask: object, boundaries: Tensor | None, shape: tuple[int, ...]) -> Visibility:
        if (key := (id(mask), id(boundaries))) not in self._masks:
            found = masks.read(mask, *shape).on(self.layout.device)
            for each in (boundaries if self.documents.reads_cu_seq_lens else None, self.documents.boundaries):
                found = found if each is None else masks.with_documents(found, each.to(self.layout.device), *shape)
            self._masks[key] = (mask, boundaries), found  # held, so that their ids stay theirs
        return self._masks[key][1]

    def visibility(self, mask: object, boundaries: Tensor | None, q: Tensor) -> Visibility:
        """For the attention that is running."""
        layout = self.layout
        if self.is_packed and any(
            isinstance(x, Tensor) and not any(x is y for y in self._whole) for x in (mask, boundaries)
        ):
            raise ReplayError("it builds its attention mask itself")
        found = layout.visibility = self._read(mask, boundaries, layout.shape if self.is_packed else q.shape[:3:2])
        if found not in layout.visibilities:
            layout.visibilities.append(found)
        if (packing := layout.packing) is None:
            return found
        if found not in self._packed:
            self._packed[found] = (
                packing.seen(found) if found is self._assumed or self._agrees(found, packing) else found
            )
        if self.is_packed and self._packed[found] is found:
            raise ReplayError("its mask lets copies see different rows")
        return self._packed[found] if self.is_packed else found

    def _agrees(self, other: Visibility, packing: Packing) -> bool:
        """Whether a further mask has the same padding, and shows all copies of a row as much of their document."""
        layout, device = self.layout, self.layout.device
        every = torch.ones(layout.shape, dtype=torch.bool, device=device)
        real, theirs = (every if x.key_mask is None else x.key_mask for x in (self._assumed, other))
        before = F.pad(real.cumsum(1), (1, 0))
        seen = before[:, 1:] - (0 if other.first is None else before.gather(1, other.first))
        starts = layout.positions(device) == (0 if self._assumed.first is None else self._assumed.first)
        unlike = (seen != packing.spread(seen)) | (seen > packing.spread(copies.ranks(real, starts)))
        if other.last is not None:
            ahead, most = other.last - layout.positions(device), self._assumed.last
            unlike |= (ahead != packing.spread(ahead)) | (ahead > 0 if most is None else other.last > most)
        unlike &= packing.any(packing.present & ~packing.rows.keep)
        lost, wrong = torch.stack(((theirs & ~packing.present).any(), (unlike | (real != theirs)).any())).tolist()
        if lost and self._has_packed:
            raise NotImplementedError("This model's layers differ in which rows are padding; patch with compact=False.")
        return not (lost or wrong)

    def _mask_among(self, arguments: Arguments) -> tuple[object, Visibility]:
        shape, boundaries = self.layout.shape, arguments.given[1].get(_BOUNDARIES[0])
        deferred = [x for x in arguments.others.values() if isinstance(x, Deferred)]
        for mask in (*deferred, *(x for x in arguments.tensors[1:] if _is_square(x, shape[1]))):
            try:
                return mask, self._read(mask, boundaries, shape)
            except (NotImplementedError, ValueError):  # attention will say so, if it is a mask at all
                continue
        return None, self._read(None, boundaries, shape)

    def _axes(self, arguments: Arguments) -> list[int | None]:
        mask = (
            self._mask_among(arguments)[0]
            if any(_is_square(x, self.layout.shape[1]) for x in arguments.tensors)
            else None
        )
        self._whole = [mask, *map(arguments.given[1].get, _BOUNDARIES)]
        return [
            None if any(x is y for y in self._whole) else token_axis(x, *self.layout.shape) for x in arguments.tensors
        ]

    def _origins(self) -> tuple[list[Tensor], str | None]:
        """What the first layer's input was computed from, and why the gradients of copies must stay apart.

        Equal values are not enough: two tokens may have one embedding, and each needs its own gradient.
        """
        (batch, seq), (args, kwargs) = self.layout.shape, self.given
        found, reason = [], None
        if kwargs.get("position_ids") is None:
            found.append(self.layout.positions(self.layout.device)[:1])
        for x in tensors_in((args, {name: x for name, x in kwargs.items() if name not in _BOUNDARIES})):
            if x.requires_grad:
                reason = "the model's input needs a gradient for each copy, as under prompt tuning"
            elif x.dim() > 1 and x.shape[1] == seq and len(x) in (1, batch):
                found.append(x)
            elif x.dim() == 3 and x.shape[1:] == (batch, seq):
                found.append(x.permute(1, 2, 0))
            elif x.dim() and not _is_square(x, seq) and not self._frozen_encoder:
                reason = f"the model takes a tensor of shape {list(x.shape)}, which has no row for each token"
        return [x.to(self.layout.device) for x in found], reason

    def _find(self, arguments: Arguments, layer: nn.Module) -> Packing | None:
        layout, batch, hidden = self.layout, self.step.choice.batch, arguments.tensors[0]
        if (
            hidden.dim() < 3
            or not hidden.numel()
            or any(type(x) not in (Tensor, nn.Parameter) for x in arguments.tensors)
        ):
            return None
        if not layout.mixes:
            layout.visibility = self._assumed = self._mask_among(arguments)[1]
        skips = self._assumed.key_mask is not None and (self.step.settings.compact or batch.scored is not None)
        shares = layout.shape[1] >= copies.LEAST_RUN and (layout.shape[0] > 1 or self._assumed.first is not None)
        if not skips and not shares:
            return None
        real, inputs, reason = layout.real(layout.device), [], None
        needed = real if skips else torch.ones_like(real)
        for rows in (batch.scored, batch.keep):
            needed = needed if rows is None else needed | rows.to(layout.device)
        if shares:
            pairs = zip(arguments.tensors, self._axes(arguments), strict=True)
            origins, reason = self._origins()
            inputs = [by_token(x, axis) for x, axis in pairs if axis is not None] + origins
            inputs += [x for x in (self._assumed.key_mask, self._assumed.first) if x is not None and layout.mixes]
            self._alike = set(map(_mark, arguments.tensors))
        task = real, layout.positions(layout.device) == 0 if layout.mixes else layout.starts(layout.device), needed
        packing = copies.find(*task, inputs, layout.backend(layout.device), self._assumed.last)
        if packing and packing.copies and reason and (layout.mixes or any(x.requires_grad for x in arguments.tensors)):
            self._say("every copy of a shared row", reason)
            packing = copies.find(*task, [], layout.backend(layout.device))
        has_both = self._assumed.first is not None and self._assumed.key_mask is not None
        if packing and packing.copies and has_both and not self._agrees(self._assumed, packing):
            self._say("every copy of a shared row", "padding amid the copies shows them different windows")
            packing = copies.find(*task, [], layout.backend(layout.device))
        if packing and not _has_backward(layer, arguments) and not all(segment.is_checked for segment in self.segments):
            self._is_trial = True  # a layer that fails the guard would already have got zeros for its padding
            return None
        return packing

    def _pack(self, arguments: Arguments, packing: Packing, is_part: bool = False) -> Arguments:
        """Arguments that every layer gets are checked and gathered once. A part's follow from its layer's."""
        tensors, unknown = list[Tensor](), list[Tensor]()
        for x, axis in zip(arguments.tensors, self._axes(arguments), strict=True):
            if axis is None or (mark := _mark(x)) in self._gathered:
                tensors.append(x if axis is None else self._gathered[mark])
                continue
            if packing.copies and not is_part and mark not in self._alike:
                unknown.append(differs(by_token(x, axis), packing.first))
            rows = as_sequence(packing.rows.gather(by_token(x.detach(), axis)), axis).detach()
            if tensors and not x.requires_grad and not is_part:
                self._gathered[mark] = rows
            tensors.append(rows.requires_grad_(x.requires_grad and torch.is_grad_enabled()))
        if unknown and torch.stack(unknown).any():
            raise ValueError("its input differs between copies")
        return Arguments(tensors, arguments.others, arguments.structure, arguments.rebuilt(tensors))

    def _mask_given(self, arguments: Arguments) -> Visibility:
        """For a model whose first layer may get no mask. Without knowing the mask, nothing is left out."""
        mask, given = self._mask_among(arguments), self.given[1].get("attention_mask")
        if isinstance(given, Tensor) and given.shape == self.layout.shape and mask[0] is None:
            return masks.read(masks.Padding(given.to(self.layout.device)), *self.layout.shape)
        self.layout.compact &= given is None or mask[0] is not None
        return mask[1]

    def _begin(self, arguments: Arguments, layer: nn.Module) -> None:
        self.step.enter(arguments.tensors[0])
        if not self._has_begun and self.layout.mixes:
            self.layout.visibility = self._assumed = self._mask_given(arguments)
            self.layout.visibilities.append(self._assumed)
        if not self._has_begun and self.layout.compact:
            self.layout.packing = self._find(arguments, layer)
        self._has_begun = True

    def _give_up(self) -> None:
        self.layout.is_whole = False
        if not self._has_packed:
            self.layout.packing, self.step.choice.ahead = None, None

    def run(
        self, segment: Segment, modules: list[nn.Module], forward: Forward, arguments: Arguments, recompute: bool
    ) -> tuple[Any, Any]:
        layout, step = self.layout, self.step
        self._begin(arguments, modules[0])
        fault = None
        try:
            if layout.packing and layout.is_whole:
                packing = layout.packing.on(arguments.tensors[0].device)
                packed, self.is_packed = (packing, self._pack(arguments, packing)), True
                result = segment.run(modules, forward, arguments, step, recompute, packed)
                self._has_packed = True
                self._alike.add(_mark(tensors_in(result[0])[0]))
                return result
            if self._is_trial and not (segment.is_checked or segment.mixes or _has_backward(modules[0], arguments)):
                return segment.without_backward(modules, forward, arguments, step, None)
        except torch.OutOfMemoryError:
            raise
        except FAULTS as error:
            fault, segment.mixes = str(error), self._is_trial
            self._give_up()
        finally:
            self.is_packed = False
        result = segment.run(modules, forward, arguments, step, recompute)
        if fault:
            self.say_failed("every row from some layer on", segment, fault)
        return result

    def batch_axis(self, hidden: Tensor, certain: bool = False) -> int:
        """1 if a layer's input is several streams, [streams, batch, seq, hidden]."""
        if hidden.dim() != 4:
            return 0
        args, kwargs = self.given
        tokens = tensors_in((args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")))
        first, second = (bool(tokens) and hidden.shape[i : i + 2] == tokens[0].shape[:2] for i in (0, 1))
        if certain and first and second:
            raise ReplayError(f"its input of shape {list(hidden.shape)} leaves open which axes are the rows")
        return int(second and not first)

    def enter_parts(self, arguments: Arguments, layer: nn.Module) -> Packing | None:
        """The packing that this layer's parts follow."""
        self._begin(arguments, layer)
        hidden, layout = arguments.tensors[0], self.layout
        if hidden.shape[:2] != layout.shape:
            raise ReplayError("it has other rows than the first layer")
        packing = layout.packing.on(hidden.device) if layout.packing and layout.is_whole else None
        if packing and packing.copies and _mark(hidden) not in self._alike and differs(hidden, packing.first):
            self._say("every row from some layer on", "a layer's input differs between copies")
            self._give_up()
            return None
        return packing

    def run_part(
        self,
        segment: Segment,
        modules: list[nn.Module],
        forward: Forward,
        arguments: Arguments,
        packing: Packing | None,
    ) -> tuple[Any, Any]:
        if packing is None:
            return segment.run(modules, forward, arguments, self.step)
        try:
            packed, self.is_packed = (packing, self._pack(arguments, packing, is_part=True)), True
            result = segment.run(modules, forward, arguments, self.step, False, packed)
        finally:
            self.is_packed = False
        self._has_packed = True
        return result

    def leave_parts(self, hidden: Tensor) -> None:
        if self.layout.packing:
            self._alike.add(_mark(hidden))

    def finish(self, hidden: Tensor) -> Tensor:
        """Takes the backbone's output. A final norm may have given the skipped rows its bias."""
        packing = self.layout.packing
        if packing and packing.skipped and self.step.settings.compact and hidden.shape[:2] == self.layout.shape:
            hidden = hidden - hidden.detach() * ~packing.on(hidden.device).present[..., None]  # keeps their gradient
        self._output = _mark(hidden) if packing and type(hidden) is Tensor else ()
        self.given, self._gathered, self._whole = ((), {}), {}, []
        return hidden

    def for_head(self, arguments: Arguments) -> tuple[Packing, Arguments] | None:
        """If the head's input is the backbone's output."""
        hidden, packing = arguments.tensors[0], self.layout.packing
        if not packing or len(arguments.tensors) > 1 or type(hidden) is not Tensor or _mark(hidden) != self._output:
            return None
        try:
            return packing.on(hidden.device), self._pack(arguments, packing.on(hidden.device))
        except ValueError:  # as after dropout
            return None
