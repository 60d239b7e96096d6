"""Packs one pass's batch at its first layer, hands each layer its rows, and says once what stands in the way."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from centrifuge._hf.masks import Attending, Deferred
from centrifuge._runtime import private
from centrifuge._training.history import History
from centrifuge._training.ops.visibility import Spans, Visibility
from centrifuge._training.packing import copies, hooks, masks, merged, sources
from centrifuge._training.packing.arguments import (
    NeedsParts,
    Unsupported,
    as_given,
    by_token,
    fingerprint,
    flatten,
    output_rows,
    rows_first,
    tensors_in,
    token_axis,
)
from centrifuge._training.packing.documents import Boundaries
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.rows import Packing, Subset

# These describe the batch's documents and labels. A layer that treats rows alone has no use for them.
UNREAD = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "shift_labels"
_EVERY_COPY = "every copy of a shared row"
_OWN_GRADIENT = "the first layer's input comes from a tensor with a gradient for each copy"


@dataclass
class Request:
    """What is known of a pass before its first layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tokens: tuple[int, ...] | None  # their shape
    boundaries: Boundaries = field(default_factory=Boundaries)
    reads_padding: bool = False  # something other than a masked loss may
    is_observed: bool = False  # by hooks, which may keep a tensor or put another in its place
    has_frozen_encoder: bool = False  # so arguments that are not by token reach the layers with no gradient
    makes_leaves: bool = False  # of its embeddings, whose gradients nobody reads
    has_unknown_code: bool = False  # that runs on the batch, outside the packed layers
    obstacle: str | None = None  # why the gradients of copies must stay apart

    def copy(self) -> "Request":
        return replace(self)


class Packed(NamedTuple):
    """A call's arguments, flattened, with [1, packed, ...] for those that are by token."""

    leaves: list[Any]
    axes: list[int | None]
    masks: dict[int, Spans]  # by their place among the leaves
    build: Callable[[Iterator[Any]], Any]
    packing: Packing

    def given(self, stand_in: Callable[[Any, Spans], Any], move: Callable[[Tensor, int], Tensor] | None = None) -> Any:
        """`(args, kwargs)`, with a `stand_in` for each mask."""
        leaves = [
            stand_in(x, self.masks[i])
            if i in self.masks
            else x
            if axis is None
            else as_given(move(x, axis) if move else x, axis)
            for i, (x, axis) in enumerate(zip(self.leaves, self.axes, strict=True))
        ]
        return self.build(iter(leaves))


class CopiesDiffer(Exception):
    """Why copies are copies no longer."""


class _NoStore:
    """Stands in for a store through which layers pass tensors on, such as shared keys and values."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsParts

    __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = get = update = _refuse


def _is_square(x: Any, seq: int) -> bool:
    return isinstance(x, Tensor) and type(x) is not LazyBatch and x.dim() in (2, 4) and x.shape[-2:] == (seq, seq)


class Packer:
    def __init__(self, layout: Layout, history: History, request: Request) -> None:
        self.layout, self.history, self.request = layout, history, request
        self.packing = self.every_row = layout.packing  # for the next layer
        self.has_packed, self.is_lazy = False, not request.is_observed
        self._given_boundaries = request.kwargs.get("cu_seq_lens_q") if request.boundaries.reads_cu_seq_lens else None
        self._unread = [name for name in UNREAD if name in request.kwargs]
        self._visibilities: dict[int, tuple[object, Visibility]] = {}
        self.unreadable: dict[int, tuple[object, Exception]] = {}
        self._spans: dict[tuple[Visibility, Packing], Spans] = {}
        self._equal_copies: set[tuple[Any, ...]] = set()  # tensors whose copies are known to be equal
        self._made = WeakIdKeyDictionary()  # batches that we made or vetted, and the rows that they were made of
        self._merged: list[weakref.ref[Tensor]] = []  # batches whose copies get one gradient between them
        self._is_over = False
        self._taken: dict[tuple[Any, ...], Tensor] = {}  # what every layer gets, such as position tables

    # Masks.

    def visibility(self, mask: object) -> Visibility:
        if id(mask) not in self._visibilities:
            shape, device = self.layout.shape, self.layout.device
            found = masks.read(mask, *shape).to(device)
            for each in (self._given_boundaries, self.request.boundaries.places):
                found = found if each is None else masks.with_documents(found, each.to(device), *shape)
            self._visibilities[id(mask)] = mask, found  # held, so that its id stays its own
        return self._visibilities[id(mask)][1]

    def masks_among(self, leaves: list[Any]) -> dict[int, object]:
        """Attention itself will say what is wrong with the others, if they are masks at all."""
        found: dict[int, object] = {}
        for i, x in enumerate(leaves):
            if x is None or type(x) is LazyBatch or (found and masks.is_for_cross_attention(x)):
                continue
            if isinstance(mask := x.original if isinstance(x, Attending) else x, Deferred) or (
                i and _is_square(mask, self.layout.shape[1])
            ):
                try:
                    if id(mask) not in self.unreadable and self.visibility(mask):
                        found[i] = mask
                except Unsupported as reason:
                    self.unreadable[id(mask)] = mask, reason.with_traceback(None)
        return found

    def _spans_of(self, visibility: Visibility, packing: Packing) -> Spans:
        if (visibility, packing) not in self._spans and isinstance(packing, Subset):
            spans = self._spans_of(visibility, packing.whole)
            is_all = packing.count == packing.whole.count
            self._spans[visibility, packing] = spans if is_all else spans.of_queries(packing.rows)
        if (visibility, packing) not in self._spans:
            is_first = visibility is self.layout.visibility
            is_sure = is_first and visibility.last is None and (visibility.first is None or visibility.key_mask is None)
            spans, unlike = packing.spans(visibility, checked=not is_sure)
            if packing.skipped and not is_first:
                keys = True if visibility.key_mask is None else visibility.key_mask
                if (keys & ~packing.present).any():
                    raise Unsupported("This model's layers differ in which rows are padding; patch with compact=False.")
            if unlike:
                raise CopiesDiffer("a mask shows copies different rows, as a window over padding does")
            if visibility not in self.layout.visibilities:
                self.layout.visibilities.append(visibility)
            self._spans[visibility, packing] = spans
        return self._spans[visibility, packing]

    def spans(self, mask: object, packing: Packing | None = None) -> Spans:
        """Attention's spans for `packing`, or else for `self.packing`, which this may change."""
        try:
            return self._spans_of(self.visibility(mask), packing or self.packing)
        except CopiesDiffer as reason:
            self.stop_sharing(reason)
            return self.spans(mask)

    # The first layer.

    def _first_mask(self, leaves: list[Any]) -> Visibility | None:
        """A mixer may get none. None if the batch has one that we cannot read."""
        given = self.request.kwargs.get("attention_mask")
        if found := self.masks_among(leaves):
            return self.visibility(next(iter(found.values())))
        if isinstance(given, Tensor) and given.shape == self.layout.shape:
            return self.visibility(masks.Padding(given))
        return self.visibility(None) if given is None else None

    def origins(self) -> tuple[dict[str, Tensor], str | None]:
        """What the first layer's input was computed from, and why the gradients of copies must stay apart.

        Equal values are not enough: two tokens may have one embedding, and each needs its own gradient.
        """
        (batch, seq), request = self.layout.shape, self.request
        found, reason = {}, request.obstacle
        named = {f"argument {i}": x for i, x in enumerate(request.args)} | request.kwargs
        for name in sorted(named, key=lambda name: name not in ("argument 0", "input_ids", "inputs_embeds")):
            is_read = name not in UNREAD or (name == "seq_idx" and self.layout.mixes)
            for x in tensors_in(named[name]) if is_read else ():
                if x.requires_grad:
                    reason = f"{name} needs a gradient for each copy, as under prompt tuning"
                if x.dim() > 1 and x.shape[1] == seq and len(x) in (1, batch):
                    found[f"more of {name}" if name in found else name] = x
                elif x.dim() == 3 and x.shape[1:] == (batch, seq):
                    found[name] = x.permute(1, 2, 0)
                elif x.dim() and not _is_square(x, seq) and not request.has_frozen_encoder:
                    reason = f"{name} has no row for each token, and may bear on a gradient"
        if request.kwargs.get("position_ids") is None:
            found["position, with no position_ids given,"] = self.layout.positions(self.layout.device)[:1]
        return found, reason

    def _owns_gradient(self, tensors: list[Tensor], packing: Packing) -> bool:
        """Whether they may come from a trained tensor that has an entry for each copy."""
        request = self.request
        return sources.may_differ_between_copies(
            tensors,
            packing,
            has_unknown_code=request.has_unknown_code,
            makes_leaves=request.makes_leaves,
            has_own_positions=request.kwargs.get("position_ids") is not None,
        )

    def obstacle_to_caching(self, leaves: list[Any]) -> str | None:
        """Why rows of another micro-batch cannot stand for this one's, even if the first layer's `leaves` are equal."""
        named = (dict(enumerate(self.request.args)) | self.request.kwargs).items()
        for name, x in ((name, x) for name, given in named if name not in UNREAD for x in tensors_in(given)):
            if x.dim() and x.shape[-1] != self.layout.shape[1]:
                return f"{name} has no entry for each token"
        trained = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
        return self.origins()[1] or (_OWN_GRADIENT if trained and self._owns_gradient(trained, self.packing) else None)

    def _with_copies(self, documents: copies.Documents, leaves: list[Any], keep: Tensor | None) -> Packing | None:
        layout, is_mask = self.layout, self.masks_among(leaves)
        inputs, reason = self.origins()
        unread = {id(self.request.kwargs[name]) for name in self._unread}
        tensors = [
            x for i, x in enumerate(leaves) if isinstance(x, Tensor) and i not in is_mask and id(x) not in unread
        ]
        for i, x in enumerate(tensors):
            if (axis := token_axis(x, *layout.shape)) is not None:
                name = f"the first layer's argument {i}" if i else "the embedding, after any dropout or noise,"
                inputs[name] = by_token(x, axis)
        seen = (layout.visibility.key_mask, layout.visibility.first) if layout.mixes else (None, None)
        inputs |= {
            name: x for name, x in zip(("keep", "padding", "document"), (keep, *seen), strict=True) if x is not None
        }
        (_, tokens), *others = inputs.items()
        inputs = {name: x.to(layout.device) for name, x in others}
        packing, unlike = copies.find(documents, [tokens.to(layout.device)], inputs)
        if unlike:
            hoped, (packing, _) = (
                packing.copies,
                copies.find(documents, [tokens.to(layout.device), *inputs.values()], {}),
            )
            if 2 * packing.copies < hoped:
                self.history.warn_of_work("rows with the same tokens apart", f"{unlike[0]} differs between them")
        if packing.copies and (trained := [x for x in tensors if x.requires_grad]) and not reason:
            reason = _OWN_GRADIENT * self._owns_gradient(trained, packing)
        try:
            if packing.copies and reason and (layout.mixes or trained):
                raise CopiesDiffer(reason)
            self._spans_of(layout.visibility, packing)
        except CopiesDiffer as why:
            self.history.warn_of_work(_EVERY_COPY, why)
            return None
        for x in tensors if packing.copies else ():
            self.trust(x)
        return packing

    def begin(self, leaves: list[Any], skips_padding: bool, scored: Tensor | None, keep: Tensor | None) -> None:
        """Takes the first layer's arguments, with its input first. Padding that is `scored` or kept is computed."""
        layout, first = self.layout, self._first_mask(leaves)
        layout.visibility, layout.compact = first or Visibility(), layout.compact and first is not None
        layout.visibilities += [layout.visibility] * layout.mixes
        self.packing = self.every_row = layout.packing
        is_plain = all(type(x) in (Tensor, nn.Parameter) for x in leaves if isinstance(x, Tensor))
        skips = skips_padding and layout.visibility.key_mask is not None and not self.request.reads_padding
        shares = layout.shape[1] >= copies.LEAST_RUN and (layout.shape[0] > 1 or layout.visibility.first is not None)
        if not (layout.compact and is_plain and leaves[0].dim() > 2 and leaves[0].numel() and (skips or shares)):
            return
        real, device = layout.real(layout.device), layout.device
        needed = real if skips else torch.ones_like(real)
        for rows in (scored, keep):
            needed = needed if rows is None else needed | rows.to(device)
        starts = layout.positions(device) == 0 if layout.mixes else layout.starts(device)
        documents = copies.Documents(real, starts, needed, layout.visibility.last)
        packing = self._with_copies(documents, leaves, keep) if shares else None
        packing = packing or copies.find(documents, [], {})[0]
        self.packing = layout.packing = packing if packing.saves else self.every_row

    def stop_sharing(self, reason: object) -> None:
        if self.packing.saves:
            self.history.warn_of_work("every row from some layer on" if self.has_packed else "every row", reason)
        self.packing = self.every_row
        self.layout.packing = self.layout.packing if self.has_packed else self.packing

    def end(self) -> None:
        """Lets go of the caller's tensors."""
        self.request.args, self.request.kwargs, self._taken = (), {}, {}
        self._is_over = True
        for batch in self._merged:
            merged.mark(batch)

    # Every layer.

    def trust(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """Notes that its copies are equal, in the graph too."""
        self._equal_copies.add(mark := fingerprint(x))
        self._made[x] = mark, rows
        if x.grad_fn is not None:
            x.grad_fn.metadata[sources.COPIES_EQUAL] = True  # type: ignore[index]
        return x

    def knows(self, x: Tensor) -> bool:
        """Whether x is a layer's output, unchanged, whose gradient nobody reads."""
        x = x if type(x) is not LazyBatch else x.made  # type: ignore[assignment]
        return x is None or (not x.is_inference() and fingerprint(x) in self._equal_copies and not hooks.is_watched(x))

    def vet(self, x: Tensor, axis: int, batch_axis: int = 0) -> None:
        """Raises unless one copy of x can stand for all."""
        if x.requires_grad and hooks.is_watched(x):
            raise CopiesDiffer("a hook reads the gradient of a hidden state")
        if x.requires_grad and self.request.is_observed and self._made.get(x, [None])[0] != fingerprint(x):
            raise CopiesDiffer("a hook changes a layer's input or output")
        if fingerprint(x) not in self._equal_copies:
            if type(x) is not Tensor or copies.differs(
                by_token(rows_first(x, batch_axis), axis), self.packing.on(x.device).first
            ):
                raise CopiesDiffer("a layer's input differs between copies")
            if x.requires_grad and self._owns_gradient([x], self.packing):
                raise CopiesDiffer("a layer's input comes from a tensor with a gradient for each copy")
            self._equal_copies.add(fingerprint(x))

    def rows_of(self, x: Any, packing: Packing, axis: int = 1, trusted: bool = True) -> Tensor:
        """[1, packed, ...]."""
        if type(x) is LazyBatch:
            if x.packing is packing and (x.made is None or x.before_reading is not None):
                return x.rows
            x = x.whole()
        if packing.copies and not trusted:
            self.vet(x, axis)
        mark, rows = self._made.get(x, (None, None)) if packing.copies else (None, None)
        if rows is None or mark != fingerprint(x) or private.gradient_hooks(x):
            rows = packing.take(by_token(x, axis))
        elif self.request.is_observed and rows.requires_grad:
            rows = merged.Tie.apply(rows, x)
        if packing.copies and rows.requires_grad and x.grad_fn is not None:
            self._note_merged(x, rows)
        return rows

    def _note_merged(self, x: Tensor, rows: Tensor) -> None:
        """Whoever holds x, or what it is a view of, must not get a gradient for it that is not the stock model's."""
        for each in (x, private.base_of(x)):
            if each is None:
                continue
            batch = weakref.ref(each)
            rows.register_hook(functools.partial(merged.refuse_if_watched, batch))
            if self._is_over:
                merged.mark(batch)
            elif self.request.is_observed or self.request.has_unknown_code:
                self._merged.append(batch)

    def _pack(self, leaves: list[Any], build: Any, packing: Packing, trusted: bool) -> Packed:
        spans = {i: self._spans_of(self.visibility(mask), packing) for i, mask in self.masks_among(leaves).items()}
        packed, axes = list(leaves), list[int | None]([None]) * len(leaves)
        for i, x in enumerate(leaves):
            if x is None or i in spans or type(x) is bool:
                continue
            if type(x) is LazyBatch:
                packed[i], axes[i] = self.rows_of(x, packing, 1, trusted), 1
            elif isinstance(x, Tensor) and (axis := token_axis(x, *packing.shape)) is not None:
                is_table = i > 0 and not x.requires_grad and not trusted
                if not is_table or (rows := self._taken.get(key := (packing, *fingerprint(x)))) is None:
                    rows = self.rows_of(x, packing, axis, trusted)
                packed[i], axes[i] = self._taken.setdefault(key, rows) if is_table else rows, axis
            elif isinstance(x, MutableMapping):
                packed[i] = _NoStore()
        return Packed(packed, axes, spans, build, packing)

    def pack(self, given: Any, packing: Packing | None = None, trusted: bool = False) -> Packed:
        """Packs a call's arguments for `packing`, or else for `self.packing`, which this may change."""
        args, kwargs = given[0], {name: x for name, x in given[1].items() if name not in self._unread}
        try:
            return self._pack(leaves := list[Any](), flatten((args, kwargs), leaves), packing or self.packing, trusted)
        except CopiesDiffer as reason:
            if packing is not None:
                raise
            self.stop_sharing(reason)
            return self.pack(given)

    def admit(self, x: Tensor, axis: int, masks: Iterable[object]) -> None:
        """Checks that copies are still equal, before a layer that runs on the batch, with its `axis` there."""
        try:
            if self.packing.copies:
                self.vet(x, 1, axis)
            for mask in masks:
                self._spans_of(self.visibility(mask), self.packing)
        except CopiesDiffer as reason:
            self.stop_sharing(reason)

    def _expand(self, rows: Tensor, packing: Packing, is_in_graph: bool) -> Tensor:
        return self.trust(packing.expand(rows, checked=True), rows if is_in_graph else None)

    def unpack(self, x: Tensor, packing: Packing, is_in_graph: bool, leaves_layer: bool) -> Tensor:
        """A module's output. It is not `is_in_graph` inside a reentrant checkpoint, which gives it a node later."""
        rows = output_rows(x, (1, packing.count))
        if rows is not x or not packing.saves or not leaves_layer:
            batch = packing.expand(rows, checked=leaves_layer)
            return batch if rows is x else batch.flatten(0, 1)
        make = functools.partial(self._expand, rows, packing, is_in_graph)
        return LazyBatch.of(rows, packing, make) if self.is_lazy and is_in_graph and type(x) is Tensor else make()
