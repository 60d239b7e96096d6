"""Finds one pass's distinct rows at its first layer, and hands each layer its arguments on those rows.

Whether copies are still equal shows only in the values. So each layer's input is checked. Once it fails, that layer and
all later ones get every row.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from centrifuge._runtime import private
from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._training.history import EVERY_ROW, History
from centrifuge._training.ops.visibility import Spans, Visibility
from centrifuge._training.packing import copies, hooks, masks, merged, sources
from centrifuge._training.packing.arguments import (
    Arguments,
    NeedsParts,
    Unsupported,
    as_given,
    by_token,
    fingerprint,
    flatten,
    output_rows,
    rows_first,
    token_axis,
)
from centrifuge._training.packing.inputs import EMBEDDINGS, ModelInputs, model_inputs, why_apart
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.mask_reader import MaskReader
from centrifuge._training.packing.request import UNREAD, Request
from centrifuge._training.packing.rows import Packing, Subset
from centrifuge._training.packing.slices import Slice

PADDING_DIFFERS = "This model's layers differ in which tokens are padding; patch with compact=False."
_OWN_GRADIENT = "the first layer's input comes from a tensor with a gradient for each copy"


class PackingRules(NamedTuple):
    """What the packer may leave out in this pass."""

    saves_rows: bool = True
    skips_padding: bool = True  # where labels or `compact=True` show that no loss reads it
    mixes: bool = False  # some layer mixes tokens with no mask, and so reads all earlier rows of its sequence
    is_observed: bool = False  # by hooks, which may keep a hidden state or put another in its place
    makes_leaves: bool = False  # of its embeddings, whose gradients nobody reads
    has_unknown_code: bool = False  # that runs on the batch, outside the packed layers
    obstacle_to_copies: str | None = None  # why the gradients of copies must stay apart
    group: SequenceGroup | None = None  # each of whose ranks computes a slice of the rows


class Signature(NamedTuple):
    """Which of a call's flattened arguments have an entry for each token, and which are masks."""

    axes: tuple[int | None, ...]
    masks: tuple[int, ...]


class PackedArguments(NamedTuple):
    """A call's arguments, flattened. Those with an entry for each token are [1, packed, ...]."""

    leaves: list[Any]
    axes: list[int | None]  # of the tokens in each leaf as it was given
    masks: dict[int, Spans]  # by their places among the leaves
    build: Callable[[Iterator[Any]], Arguments]
    packing: Packing

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self.axes), tuple(self.masks))

    def rebuilt(self, masks: dict[int, object]) -> Arguments:
        """The arguments as the module takes them, with these `masks` in their places."""
        leaves: list[Any] = list(map(as_given, self.leaves, self.axes))
        for place, mask in masks.items():
            leaves[place] = mask
        return self.build(iter(leaves))


def _is_activation(x: object) -> bool:
    return isinstance(x, Tensor) and (x.requires_grad or type(x) is not Tensor)


class _Repeated:
    """What a layer got beside its hidden states, and that packed. The next layer mostly gets the very same."""

    def __init__(self, given: list[Any], packed: PackedArguments) -> None:
        self._given = given
        self._tensors = [x for x in given if isinstance(x, Tensor)]
        self._versions = [*map(private.version_of, self._tensors)]
        self.packed = packed._replace(leaves=packed.leaves[1:])

    def matches(self, given: list[Any], packing: Packing) -> bool:
        if packing is not self.packed.packing or len(given) != len(self._given):
            return False
        return all(map(operator.is_, given, self._given)) and self._versions == [
            *map(private.version_of, self._tensors)
        ]


class CopiesDiffer(Exception):
    """Why copies are copies no longer."""


class _NoStore:
    """Stands in for a store through which layers pass tensors on, such as shared keys and values."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsParts("it reads or writes a store that the layers share")

    __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = get = update = _refuse


class Packer:
    def __init__(self, layout: Layout, history: History, request: Request, rules: PackingRules) -> None:
        self.layout = layout
        self.history = history
        self.request = request
        self.rules = rules
        self.masks = MaskReader(layout, request)
        self.packing = layout.packing  # for the next layer
        self.every_row = layout.packing
        self.has_packed = False
        self._unread = [name for name in UNREAD if name in request.kwargs]
        self._has_own_positions = request.kwargs.get("position_ids") is not None
        self._spans: dict[tuple[Visibility, Packing], Spans] = {}
        self._equal_copies: set[tuple[Any, ...]] = set()  # fingerprints of tensors whose copies are known to be equal
        self._made = WeakIdKeyDictionary()  # batches that we made or vetted, and the rows that they were made of
        self._merged: list[weakref.ref[Tensor]] = []  # batches whose copies get one gradient between them
        self._tables: dict[tuple[Any, ...], Tensor] = {}  # packed rows of what every layer gets, such as positions
        self._slices: dict[Packing, Slice] = {}
        self._repeated: _Repeated | None = None
        self._is_over = False

    # The first layer.

    def begin(self, leaves: list[Any], skips_padding: bool, scored: Tensor | None, keep: Tensor | None) -> None:
        """Takes the first layer's arguments, with its input first. Padding that is `scored` or kept is computed."""
        layout = self.layout
        visibility = self._first_visibility(leaves)
        layout.mixes = self.rules.mixes
        layout.compact = self.rules.saves_rows and visibility is not None
        layout.visibility = visibility or Visibility()
        if layout.mixes:
            layout.visibilities.append(layout.visibility)
        self.packing = self.every_row = layout.packing

        hidden = leaves[0]
        is_plain = all(type(x) in (Tensor, nn.Parameter) for x in leaves if isinstance(x, Tensor))
        if not (layout.compact and is_plain and hidden.dim() > 2 and hidden.numel()):
            return
        batch, seq = layout.shape
        has_several_documents = batch > 1 or layout.visibility.first is not None
        may_have_copies = has_several_documents and seq >= copies.LEAST_RUN
        skips_padding = skips_padding and self.rules.skips_padding and layout.visibility.key_mask is not None
        if not (skips_padding or may_have_copies):
            return

        documents = self._documents(skips_padding, (scored, keep))
        packing = self._with_copies(documents, leaves, keep) if may_have_copies else None
        if packing is None:
            packing = copies.find(documents, [], {})[0]
        if packing.saves:
            self.packing = layout.packing = packing

    def _first_visibility(self, leaves: list[Any]) -> Visibility | None:
        """A mixer may get no mask. None if the batch has one that we cannot read."""
        if found := self.masks.among(leaves):
            return self.masks.visibility(next(iter(found.values())))
        given = self.request.kwargs.get("attention_mask")
        if given is None:
            return self.masks.visibility(None)
        if isinstance(given, Tensor) and given.shape == self.layout.shape:
            return self.masks.visibility(masks.Padding(given))
        return None

    def _documents(self, skips_padding: bool, also_needed: Iterable[Tensor | None]) -> copies.Documents:
        layout = self.layout
        real = layout.real(layout.device)
        needed = real if skips_padding else torch.ones_like(real)
        for rows in also_needed:
            if rows is not None:
                needed = needed | rows.to(layout.device)
        starts = layout.positions(layout.device) == 0 if layout.mixes else layout.starts(layout.device)
        return copies.Documents(real, starts, needed, layout.visibility.last)

    def model_inputs(self) -> ModelInputs:
        found = model_inputs(self.request, self.layout)
        return found._replace(obstacle=found.obstacle or self.rules.obstacle_to_copies)

    def obstacle_in_graph(self, leaves: list[Any], packing: Packing) -> str | None:
        """Why the gradients of copies must stay apart, if the graph behind the first layer's `leaves` shows a cause."""
        trained = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
        return _OWN_GRADIENT if trained and self._has_gradient_for_each_copy(trained, packing) else None

    def _has_gradient_for_each_copy(self, tensors: list[Tensor], packing: Packing) -> bool:
        return sources.may_differ_between_copies(
            tensors,
            packing,
            has_unknown_code=self.rules.has_unknown_code,
            makes_leaves=self.rules.makes_leaves,
            has_own_positions=self._has_own_positions,
        )

    def _with_copies(self, documents: copies.Documents, leaves: list[Any], keep: Tensor | None) -> Packing | None:
        """None if the copies cannot be shared."""
        mask_places = self.masks.among(leaves)
        unread = {id(self.request.kwargs[name]) for name in self._unread}
        tensors = [
            x for i, x in enumerate(leaves) if isinstance(x, Tensor) and i not in mask_places and id(x) not in unread
        ]
        inputs = self.model_inputs()
        packing = self._find_copies(documents, inputs.by_token | self._layer_inputs(tensors, keep))
        try:
            if packing.copies and (self.layout.mixes or any(x.requires_grad for x in tensors)):
                obstacle = inputs.obstacle or self.obstacle_in_graph(tensors, packing)
                if obstacle:
                    raise CopiesDiffer(obstacle)
            self._spans_of(self.layout.visibility, packing)
        except CopiesDiffer as reason:
            self.history.warn_of_work("computes every copy of a shared prefix", reason)
            return None
        if packing.copies:
            for x in tensors:
                self.trust(x)
        return packing

    def _layer_inputs(self, tensors: list[Tensor], keep: Tensor | None) -> dict[str, Tensor]:
        """What else must be equal in copies, under the names that a warning gives."""
        layout = self.layout
        found: dict[str, Tensor | None] = {}
        for i, x in enumerate(tensors):
            if (axis := token_axis(x, *layout.shape)) is not None:
                name = f"the first layer's argument {i}" if i else EMBEDDINGS
                found[name] = by_token(x, axis)
        found["keep"] = keep
        if layout.mixes:
            found["padding"] = layout.visibility.key_mask
            found["document"] = layout.visibility.first
        return {name: x for name, x in found.items() if x is not None}

    def _find_copies(self, documents: copies.Documents, inputs: dict[str, Tensor]) -> Packing:
        """Hashes the tokens alone, which mostly is enough, and else all inputs."""
        others = {name: x.to(self.layout.device) for name, x in inputs.items()}
        tokens = others.pop(next(iter(others)))
        by_tokens, differing = copies.find(documents, [tokens], others)
        if not differing:
            return by_tokens
        by_all, _ = copies.find(documents, [tokens, *others.values()], {})
        if 2 * by_all.copies < by_tokens.copies:
            self.history.warn_of_work("does not share some equal prefixes", why_apart(differing[0]))
        return by_all

    def stop_sharing(self, reason: object) -> None:
        """Gives every row to all layers from here on."""
        if self.packing.saves:
            self.history.warn_of_work(f"{EVERY_ROW} from some layer on" if self.has_packed else EVERY_ROW, reason)
        self.packing = self.every_row
        if not self.has_packed:
            self.layout.packing = self.every_row

    @property
    def leaves_out_rows(self) -> bool:
        return self.packing.saves or self.rules.group is not None

    def sliced(self, packing: Packing) -> Packing:
        """Those of these rows that this rank computes."""
        if self.rules.group is None or isinstance(packing, Slice):
            return packing
        if packing not in self._slices:
            self._slices[packing] = Slice(packing, self.rules.group)
        return self._slices[packing]

    def end(self) -> None:
        """Lets go of the caller's tensors."""
        self.request = replace(self.request, args=(), kwargs={}, stock_kwargs={})
        self._tables = {}
        self._repeated = None
        self._is_over = True
        for batch in self._merged:
            merged.mark(batch)

    # Masks.

    def spans(self, mask: object, packing: Packing) -> Spans:
        """The mask among these packed rows. Raises `CopiesDiffer` if it shows copies different rows."""
        return self._spans_of(self.masks.visibility(mask), packing.unsliced)

    def _spans_of(self, visibility: Visibility, packing: Packing) -> Spans:
        key = visibility, packing
        if key not in self._spans:
            self._spans[key] = self._new_spans(visibility, packing)
        return self._spans[key]

    def _new_spans(self, visibility: Visibility, packing: Packing) -> Spans:
        if isinstance(packing, Subset):
            spans = self._spans_of(visibility, packing.whole)
            return spans if packing.count == packing.whole.count else spans.of_queries(packing.rows)
        is_first = visibility is self.layout.visibility
        is_simple = visibility.last is None and (visibility.first is None or visibility.key_mask is None)
        spans, differs_between_copies = packing.spans(visibility, checked=not (is_first and is_simple))
        if packing.skipped and not is_first:
            keys = True if visibility.key_mask is None else visibility.key_mask
            if (keys & ~packing.present).any():
                raise Unsupported(PADDING_DIFFERS)
        if differs_between_copies:
            raise CopiesDiffer(
                "the attention mask shows the copies different tokens, as a sliding window over padding does. Pad on "
                "the right"
            )
        if visibility not in self.layout.visibilities:
            self.layout.visibilities.append(visibility)
        return spans

    # Whether a tensor's copies are equal.

    def trust(self, x: Tensor, rows: Tensor | None = None, packing: Packing | None = None) -> Tensor:
        """Notes that its copies are equal, in the graph too. It may have been expanded from the `rows` of a packing."""
        mark = fingerprint(x)
        self._equal_copies.add(mark)
        self._made[x] = mark, rows, packing
        if x.grad_fn is not None:
            x.grad_fn.metadata[sources.COPIES_EQUAL] = True  # type: ignore[index]
        return x

    def knows(self, x: Tensor) -> bool:
        """Whether x is a layer's output, unchanged, whose gradient nobody reads."""
        if type(x) is LazyBatch:
            if x.made is None:
                return True
            x = x.made
        return not x.is_inference() and fingerprint(x) in self._equal_copies and not hooks.is_watched(x)

    def _vet(self, x: Tensor, axis: int, batch_axis: int = 0) -> None:
        """Raises unless one copy of x can stand for all."""
        mark = fingerprint(x)
        if x.requires_grad and hooks.is_watched(x):
            raise CopiesDiffer("a hook reads the gradient of a hidden state. Remove the hook while you train")
        if x.requires_grad and self.rules.is_observed and self._made.get(x, [None])[0] != mark:
            raise CopiesDiffer("a hook changes a layer's input or output. Remove the hook while you train")
        if mark in self._equal_copies:
            return
        first = self.packing.on(x.device).first
        if type(x) is not Tensor or copies.differs(by_token(rows_first(x, batch_axis), axis), first):
            raise CopiesDiffer("a layer's input differs between copies")
        if x.requires_grad and self._has_gradient_for_each_copy([x], self.packing):
            raise CopiesDiffer("a layer's input comes from a tensor with a gradient for each copy")
        self._equal_copies.add(mark)

    def check_on_batch(self, x: Tensor | None, batch_axis: int = 0, masks: Iterable[object] = ()) -> None:
        """Stops sharing unless copies are equal in x, which is not packed, and under these masks."""
        try:
            if x is not None and self.packing.copies:
                self._vet(x, 1, batch_axis)
            for mask in masks:
                self.spans(mask, self.packing)
        except CopiesDiffer as reason:
            self.stop_sharing(reason)

    # A module's arguments and results.

    def rows_of(self, x: Tensor, packing: Packing, axis: int = 1, trusted: bool = True) -> Tensor:
        """[1, packed, ...]. Unless x is `trusted`, this raises `CopiesDiffer` if its copies have different values."""
        if type(x) is LazyBatch:
            if x.packing.unsliced is packing.unsliced and (x.made is None or x.before_reading is not None):
                return x.rows if x.packing is packing else packing.own_rows(x.packing.gathered(x.rows))
            x = x.materialize()
        if not packing.copies:
            return packing.take(by_token(x, axis))
        if not trusted:
            self._vet(x, axis)
        mark, rows, made_for = self._made.get(x, (None, None, None))
        if rows is None or made_for is not packing or mark != fingerprint(x) or private.gradient_hooks(x):
            rows = packing.take(by_token(x, axis))
        elif self.rules.is_observed and rows.requires_grad:
            rows = merged.Tie.apply(rows, x)
        if rows.requires_grad and x.grad_fn is not None:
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
            elif self.rules.is_observed or self.rules.has_unknown_code:
                self._merged.append(batch)

    def _table_rows(self, x: Tensor, packing: Packing, axis: int) -> Tensor:
        key = packing, fingerprint(x)
        rows = self._tables.get(key)
        if rows is None:
            rows = self._tables[key] = self.rows_of(x, packing, axis, trusted=False)
        return rows

    def pack_for(self, packing: Packing, arguments: Arguments, trusted: bool = False) -> PackedArguments:
        """A call's arguments on these rows. Raises `CopiesDiffer` if copies have different values."""
        args, kwargs = arguments
        packing = self.sliced(packing)
        if self._unread:
            kwargs = {name: x for name, x in kwargs.items() if name not in self._unread}
        leaves: list[Any] = []
        build = flatten((args, kwargs), leaves)
        hidden, *others = leaves
        follows_a_layer = type(hidden) is LazyBatch and not self._is_over
        if follows_a_layer and self._repeated is not None and self._repeated.matches(others, packing):
            before = self._repeated.packed
            leaves = [self.rows_of(hidden, packing, 1, trusted), *before.leaves]
            return PackedArguments(leaves, before.axes, before.masks, build, packing)
        packed = self._pack_leaves(leaves, build, packing, trusted)
        if follows_a_layer and not trusted and not any(map(_is_activation, others)):
            self._repeated = _Repeated(others, packed)
        return packed

    def _pack_leaves(
        self, leaves: list[Any], build: Callable[[Iterator[Any]], Arguments], packing: Packing, trusted: bool
    ) -> PackedArguments:
        spans = {place: self.spans(mask, packing) for place, mask in self.masks.among(leaves).items()}
        axes: list[int | None] = [None] * len(leaves)
        for place, x in enumerate(leaves):
            if x is None or place in spans or type(x) is bool:
                continue
            if type(x) is LazyBatch:
                axes[place] = 1
                leaves[place] = self.rows_of(x, packing, 1, trusted)
            elif isinstance(x, Tensor) and (axis := token_axis(x, *packing.shape)) is not None:
                axes[place] = axis
                if place == 0 or x.requires_grad or trusted:
                    leaves[place] = self.rows_of(x, packing, axis, trusted)
                else:
                    leaves[place] = self._table_rows(x, packing, axis)
            elif isinstance(x, MutableMapping):
                leaves[place] = _NoStore()
        return PackedArguments(leaves, axes, spans, build, packing)

    def pack(self, arguments: Arguments, trusted: bool = False) -> PackedArguments:
        """A call's arguments on the distinct rows, or on every row if their copies differ."""
        try:
            return self.pack_for(self.packing, arguments, trusted)
        except CopiesDiffer as reason:
            self.stop_sharing(reason)
        return self.pack_for(self.every_row, arguments)

    def _expand(self, rows: Tensor, packing: Packing, is_in_graph: bool) -> Tensor:
        return self.trust(packing.expand(rows, checked=True), rows if is_in_graph else None, packing)

    def unpack(self, x: Tensor, packing: Packing, is_in_graph: bool, leaves_layer: bool) -> Tensor:
        """A module's output, in the batch's shape.

        It is not `is_in_graph` inside a reentrant checkpoint, which gives it a node later.
        """
        rows = output_rows(x, (1, packing.count))
        if rows is not x:
            return packing.expand(rows, checked=leaves_layer).flatten(0, 1)
        if not (packing.saves and leaves_layer):
            return packing.expand(rows, checked=leaves_layer)
        make = functools.partial(self._expand, rows, packing, is_in_graph)
        if self.rules.is_observed or not is_in_graph or type(x) is not Tensor:
            return make()
        return LazyBatch.of(rows, packing, make)
