"""The probe's pass. The model's own code runs on the batch, and each layer is tried where the model calls it.

A layer that passes goes on with a sample of the rows. One that fails runs on the batch, and its parts are tried.
The pass goes through all layers whatever it finds, as other ranks may wait for them.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from centrifuge._hf.interface import engaged
from centrifuge._hf.masks import DeferredMask
from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._runtime.swapping import swapped
from centrifuge._training.history import History
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.attention import (
    MaskBinder,
    OurMask,
    OwnAttention,
    OwnMask,
    Route,
    as_stock,
    is_left_to_stock,
)
from centrifuge._training.layers.parts import call_by_token
from centrifuge._training.layers.survey import Survey
from centrifuge._training.layers.unit import Code, Unit, has_convolution, has_matrix, parts_of, running
from centrifuge._training.packing.arguments import (
    Arguments,
    NeedsParts,
    NotRowWise,
    Unsupported,
    cannot_replay,
    first_tensor,
    mapped,
    rows_first,
)
from centrifuge._training.packing.layout import Layout
from centrifuge._training.packing.lazy import LazyBatch, materialize
from centrifuge._training.packing.packer import Packer, PackingRules
from centrifuge._training.packing.request import Request
from centrifuge._training.packing.rows import Packing
from centrifuge._training.probe.causality import NOT_CAUSAL, check_mixer
from centrifuge._training.probe.conditions import without_trace
from centrifuge._training.probe.facts import Facts, Packable
from centrifuge._training.probe.row_checks import Fails, KeepsStatistics, NeedsEveryRow, check_rows
from centrifuge._training.probe.trials import Sample, Trials

_OWN_CACHE = (
    "Centrifuge cannot skip tokens in layers to which the model gives a KV cache of its own, even in training. A "
    "later release of transformers may not do that."
)
_SIDE_OUTPUTS = "output_hidden_states", "output_router_logits"


class _MaskOnBatch(OurMask):
    original: DeferredMask

    def __init__(self, original: DeferredMask, attention: Code) -> None:
        super().__init__(original, frozenset())
        self._attention = attention

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Any]:
        self.original.check_keys(key)
        return self._attention(module, query, key, value, self.original, **options)


class ProbePass:
    """Its trials take up to `rows` rows."""

    def __init__(self, survey: Survey, request: Request, route: Route, rows: int) -> None:
        self.survey = survey
        self.structure = survey.structure
        self.request = request
        self.rows = rows
        self.facts = Facts(route=route)
        self.attention_calls = 0
        self.layout = Layout("reference")
        self.packer = Packer(self.layout, History(), request, PackingRules(saves_rows=False))
        self.binder = MaskBinder(self.packer, route)
        self.sample = self.layout.packing
        self._passed = frozenset(request.kwargs if self.structure.config is not None else ())
        self._packable: dict[Unit, Packable] = {}
        self._batch_axes: dict[Unit, int] = {}  # of the layers so far
        self._parts: dict[Unit, bool] = {}  # of the layer that is running, and whether each may get flat rows
        self._made_masks: list[DeferredMask] = []
        self._early_masks: list[object] = []  # those that were made before the first layer
        self._first_masks: list[object] = []  # those that it got
        self._last_rows: Tensor | None = None  # that the layer before gave
        self._was_read = False  # that layer's output
        self._is_in_trial = False
        self._is_on_batch = False  # in a call that no part is tried in

    def run(self, backbone: Code, device: torch.device) -> Facts:
        args, kwargs = _copied((self.request.args, self.request.kwargs))
        kwargs |= {name: False for name in _SIDE_OUTPUTS if kwargs.get(name)}
        with without_trace(self.structure, device), ExitStack() as stack:
            stack.callback(running.reset, running.set(self))
            if self.facts.route is Route.INTERFACE:
                self._made_masks = stack.enter_context(engaged(self.structure.config, self._attention, OwnAttention))
            backbone(*args, **kwargs)
        return replace(self.facts, packable=self._packable, batch_axes=self._batch_axes)

    def _note(self, **found: Any) -> None:
        self.facts = replace(self.facts, **found)

    def _refuse(self, message: str, filter_error: Exception | None) -> None:
        self._note(refusal=self.facts.refusal or message)
        self._refuse_filtering(filter_error)

    def _refuse_filtering(self, error: Exception | None) -> None:
        if self.facts.filter_error is None and error is not None:
            self._note(filter_error=error.with_traceback(None))

    def _attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        """Attention that comes without a mask of ours."""
        if self._is_in_trial:
            self.binder.refuse(mask)
        self.attention_calls += 1
        if not is_left_to_stock(q, k, self.layout.shape, options):  # so a real pass will give it to our kernels
            try:
                OurMask(mask, self._passed).check(module, q, k, options)
            except Unsupported as reason:
                self._refuse(str(reason), reason)
        return as_stock(module, q, k, v, mask, **options)

    # The units' calls.

    def takes(self, unit: Unit) -> bool:
        if self._is_in_trial or self._is_on_batch:
            return False
        return unit in self._parts or unit in self.structure.layers or unit in self.structure.final_norms

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if unit not in self.structure.layers:
            return self._part(unit, (args, kwargs))
        collector = private.output_collector()
        token = collector.set(None)
        try:
            with parallelism.whole_weights(unit.with_wrappers, reshards=True):
                return self._layer(unit, (args, kwargs))
        finally:
            collector.reset(token)

    def _trials(self, forward: Code, arguments: Arguments) -> Trials:
        return Trials(forward, self.packer.pack_for(self.sample, arguments, trusted=True), self.binder, self._passed)

    def _check(self, unit: Unit, trials: Trials, must_attend: bool = False) -> Packable:
        """Raises unless the module treats each row alone."""
        device = first_tensor((tuple(trials.arguments.leaves), {})).device
        with_gradient = not parallelism.gathers_at_each_call(unit.modules)
        with swapped(vars(self), "_is_in_trial", True):
            behaviour = check_rows(trials, unit.modules, device, self.rows, with_gradient, must_attend)
        if behaviour.has_unknown_noise:
            cause = "it draws random numbers in a way that cannot be recorded; use F.dropout"
            self._refuse_filtering(cannot_replay(unit.name, cause))
        return Packable(trials.arguments.signature, behaviour)

    def _needs_every_row(self, unit: Unit, reason: NeedsEveryRow) -> None:
        """A filtered pass can give a record its rows, by computing the padding."""
        message = f"Centrifuge cannot skip tokens in {unit.name}: {reason}."
        if isinstance(reason, KeepsStatistics):
            self._note(keeper_of_statistics=self.facts.keeper_of_statistics or unit.name)
            self._refuse(message, None)
        else:
            self._refuse(message, Unsupported(f"{message} Patch with drop=0."))

    # Layers.

    def _batch_axis(self, shape: torch.Size) -> int:
        """1 if a layer's input is several streams, [streams, batch, seq, hidden]."""
        if len(shape) != 4 or shape[1:3] != self.request.shape:
            return 0
        if shape[:2] == self.request.shape:
            raise Unsupported(
                "Centrifuge cannot tell which axes are the batch and the sequence in a layer's input of shape "
                f"{list(shape)}."
            )
        return 1

    def _enter(self, unit: Unit, arguments: Arguments) -> None:
        """Notes where the layer's input has its rows, and what the model did with it since the layer before."""
        hidden = first_tensor(arguments)
        leaves = pytree.tree_leaves(arguments)
        if any(isinstance(x, Cache) for x in leaves):
            raise Unsupported(_OWN_CACHE)
        axis = self._batch_axes[unit] = self._batch_axis(hidden.shape)
        is_first = not self.facts.layers
        self._note(layers=(*self.facts.layers, unit))
        if is_first:
            self._enter_first(rows_first(hidden, axis), leaves)
        elif self._was_read or type(hidden) is not LazyBatch or hidden.rows is not self._last_rows:
            self._note(reads_between_layers=True)
        if hidden.shape[axis : axis + 2] != self.layout.shape:
            raise Unsupported(
                f"Centrifuge needs the same tokens in every layer, and {unit.name} gets others than the first."
            )
        self._note_masks(leaves)

    def _enter_first(self, hidden: Tensor, leaves: list[Any]) -> None:
        layout = self.layout
        layout.shape = tuple(hidden.shape[:2])
        layout.device = hidden.device
        layout.packing = Packing(layout.shape, layout.device)
        self.packer.begin([hidden, *leaves], skips_padding=False, scored=None, keep=None)
        self.sample = Sample(layout.shape, layout.device, self.rows)
        self._early_masks = list(self._made_masks)
        self._first_masks = list(self.packer.masks.among(leaves).values())

    def _note_masks(self, leaves: list[Any]) -> None:
        for mask in self.packer.masks.among(leaves).values():
            self.packer.spans(mask, self.sample)  # so that the layout knows whether it looks ahead
            if self.facts.later_masks is None or any(mask is each for each in self._first_masks):
                continue
            number = next((i for i, each in enumerate(self._early_masks) if each is mask), None)
            later = None if number is None else tuple(sorted({*self.facts.later_masks, number}))
            self._note(later_masks=later)

    def _layer(self, unit: Unit, arguments: Arguments) -> Any:
        is_new = unit not in self._batch_axes
        try:
            self._enter(unit, arguments)
            if is_new and not self.facts.refuses_all:
                return self._try_layer(unit, arguments)
        except Unsupported as reason:
            self._refuse(str(reason), reason)
        if unit in self._packable:
            return self._on_sample(self._trials(unit.module.forward, arguments))
        return self._on_batch(unit.module.forward, arguments)

    def _try_layer(self, unit: Unit, arguments: Arguments) -> Any:
        if self.facts.route is Route.NONE or has_convolution(unit.modules):
            return self._try_in_parts(unit, arguments, mixes=True)
        if self._batch_axes[unit] or self.survey.hooked_inside(unit) is not None:
            return self._try_in_parts(unit, arguments, mixes=False)
        try:
            trials = self._trials(unit.module.forward, arguments)
            self._packable[unit] = self._check(unit, trials, must_attend=self.facts.route is Route.INTERFACE)
        except NeedsEveryRow as reason:
            self._needs_every_row(unit, reason)
            return self._try_in_parts(unit, arguments, mixes=False)
        except NeedsParts:
            return self._try_in_parts(unit, arguments, mixes=False)
        except NotRowWise as reason:
            return self._try_in_parts(unit, arguments, mixes=True, failure=reason)
        self.attention_calls += self._packable[unit].behaviour.attentions
        return self._on_sample(trials)

    def _on_sample(self, trials: Trials) -> Any:
        with swapped(vars(self), "_is_in_trial", True):
            result = trials.on_sample()
        result = pytree.tree_map_only(Tensor, lambda x: self.packer.unpack(x, self.sample, True, True), result)
        output = first_tensor(((result,), {}))
        self._was_read = False
        self._last_rows = None
        if type(output) is LazyBatch:
            self._last_rows = output.rows
            output.before_reading = lambda: setattr(self, "_was_read", True)
        return result

    def _on_batch(self, forward: Code, arguments: Arguments) -> Any:
        args, kwargs = materialize(arguments)
        with swapped(vars(self), "_is_on_batch", True):
            return forward(*args, **kwargs)

    def _try_in_parts(self, unit: Unit, arguments: Arguments, mixes: bool, failure: NotRowWise | None = None) -> Any:
        """`failure` is how the layer has failed the checks, where nothing had suggested that it would."""
        arguments = mapped(materialize(arguments), self._opaque_if_mask)
        attention_calls = self.attention_calls
        is_causal = self._is_causal(unit, arguments) if mixes else True
        direct = private.children_of(unit.module).values()
        self._parts = {part: part.module in direct for part in parts_of(unit.module, unit.path)}
        try:
            result = unit.module.forward(*arguments[0], **arguments[1])
        finally:
            parts = self._parts
            self._parts = {}
        has_attended = self.attention_calls > attention_calls or self.facts.route is Route.SDPA
        if mixes or not has_attended:
            self._note(mixes=True)
        if failure is not None and has_attended:
            self._note(unexpected_mixers=self.facts.unexpected_mixers | {unit, *parts})
            if not isinstance(failure, Fails | OwnMask):
                self._refuse_filtering(cannot_replay(unit.name, failure))
        if not is_causal:
            self._refuse(
                f"Centrifuge cannot skip tokens in {unit.name}: {NOT_CAUSAL}.", cannot_replay(unit.name, NOT_CAUSAL)
            )
        return result

    def _opaque_if_mask(self, x: object) -> object:
        """A real pass puts a mask of ours there, and so the layer must not read this one either."""
        return _MaskOnBatch(x, self._attention) if isinstance(x, DeferredMask) and self.packer.masks.among([x]) else x

    def _is_causal(self, unit: Unit, arguments: Arguments) -> bool:
        if self.layout.looks_ahead:
            return True
        leaves, structure = pytree.tree_flatten(arguments)
        place = next(i for i, x in enumerate(leaves) if isinstance(x, Tensor))

        def layer(hidden: Tensor) -> Tensor:
            changed = structure.unflatten([*leaves[:place], hidden, *leaves[place + 1 :]])
            return first_tensor(((self._on_batch(unit.module.forward, changed),), {}))

        found = check_mixer(layer, unit.modules, leaves[place], self._batch_axes[unit], self.layout)
        if found.keeps_statistics:
            self._needs_every_row(unit, KeepsStatistics())
        return found.is_causal

    # Parts of layers, and the modules after the layers.

    def _part(self, unit: Unit, arguments: Arguments) -> Any:
        """Tries the module whole. If that fails, the modules inside it are tried in its place."""
        arguments = materialize(arguments)
        is_final_norm = unit not in self._parts
        if is_final_norm and self.survey.gathers_at_each_call:
            return self._on_batch(unit.stock, arguments)
        if unit not in self._packable and self.survey.hooked_inside(unit) is None:
            self._try_part(unit, arguments)
        if is_final_norm or unit in self._packable:
            return self._on_batch(unit.stock, arguments)
        for part in parts_of(unit.module, unit.path):
            self._parts[part] = False  # an expert may get as many rows as there are tokens
        return unit.stock(*arguments[0], **arguments[1])

    def _try_part(self, unit: Unit, arguments: Arguments) -> None:
        call = call_by_token(unit.module.forward, arguments, self.layout.shape, self._parts.get(unit, False))
        if call is None:
            return
        # A layer's weights are whole by now.
        own: list[nn.Module] = [] if unit in self._parts else unit.modules
        try:
            with parallelism.whole_weights(own, reshards=False):
                packable = self._check(unit, self._trials(call.forward, call.arguments))
            self._packable[unit] = packable._replace(takes_flat_rows=call.was_flat)
        except NeedsEveryRow as reason:
            self._needs_every_row(unit, reason)
        except Unsupported as reason:
            self._refuse(str(reason), reason)
        except (NotRowWise, NeedsParts) as reason:
            if unit in self._parts and not any(map(has_matrix, unit.modules[1:])):
                cause = f"{unit.name} fails on fewer tokens ({reason})"
                self._note(unpackable_matrices=(*self.facts.unpackable_matrices, cause))


def _copied(arguments: Arguments) -> Arguments:
    """New tensors in new containers, as the model may write to either."""
    leaves, structure = pytree.tree_flatten(arguments)
    return structure.unflatten([x.detach().clone() if isinstance(x, Tensor) else x for x in leaves])
