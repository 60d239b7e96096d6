"""One pass through the layers: each runs whole on the packed rows, or on the batch with its parts on those."""

import functools
import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from centrifuge._hf.interface import naming_ours, stock_attention, stock_mask_for, stock_name
from centrifuge._hf.masks import Deferred
from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._runtime.swapping import swapped
from centrifuge._training.filtering.replay.tape import refusals
from centrifuge._training.filtering.step import Step
from centrifuge._training.model import probing, replaying, units
from centrifuge._training.model.attention import BatchMask, PackedSDPA, TreeMask, placeholder
from centrifuge._training.model.cached import CachedPass
from centrifuge._training.model.units import Code, Restart, Unit
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, Unsupported, mapped, rows_first, tensors_in
from centrifuge._training.packing.hooks import hooked_among
from centrifuge._training.packing.lazy import LazyBatch, whole
from centrifuge._training.packing.packer import Packed, Packer
from centrifuge._training.packing.probe import Fails
from centrifuge._training.packing.rows import Packing, Subset
from centrifuge._training.packing.trials import random_rewinder

OWN_MASK = "it builds its attention mask itself"


class LayerInfo(NamedTuple):
    """What is known of a layer before the pass."""

    modules: list[nn.Module]
    hook_inside: str | None  # a user's hook that will see activations
    is_watched: bool  # its input and output are looked at


class Running:
    """`config` is a transformers model's. `compiler` is `torch.compile`'s, if the whole model is compiled."""

    def __init__(self, step: Step, packer: Packer, surveys: dict[Unit, LayerInfo], config: Any, compiler: Any) -> None:
        self.step, self.packer, self.surveys, self.config, self.compiler = step, packer, surveys, config, compiler
        self.enabled: set[Unit] = set(surveys)
        self.used: dict[Unit, Packing | None] = {}  # None: it ran on the batch. A checkpoint's second run does the same
        self.attended: dict[Unit, Packing] = {}  # what such a layer's attention ran on
        self.gathers = False  # a module's call may be a collective, so all ranks must make the same ones
        self.attends = True  # by our kernels
        self.recomputed: set[nn.Module] = set()  # by the replay, in the place of their checkpoints
        self.layer: Unit | None = None  # that is running
        self.cached: CachedPass | None = None  # if it shares a prefix with other micro-batches
        self.is_inside = self.is_stock = self.is_over = False
        self.is_open, self.has_backward = True, torch.is_grad_enabled()
        self._passed = frozenset(packer.request.kwargs if config else ())
        self._masks: dict[tuple[Any, ...], TreeMask] = {}
        self._backward_pass = -1
        self._selective: Any = None  # the mode of a selective checkpoint, while it is set aside

    def takes(self, unit: Unit) -> bool:
        return self.is_open and not self.is_inside and unit in (self.used if self.is_over else self.enabled)

    # Attention.

    def _avoids_sdpa(self) -> bool:
        """Whether plain sequences go to our kernel too.

        Eager attention has a second derivative. And with `compact=True` a pass may score what another trains on: on a
        CPU, our kernel rounds a sequence alike in any batch.
        """
        is_eager = self.config is not None and stock_name(self.config) == "eager"
        return is_eager or (bool(self.step.settings.compact) and self.step.layout.device.type == "cpu")

    def mask(self, original: object, spans: Spans, kind: Any = TreeMask, **more: Any) -> TreeMask:
        if (key := (id(original), id(spans))) not in self._masks or kind is not TreeMask:
            if self._avoids_sdpa():
                spans = spans._replace(sequences=0)
            made = kind(original, spans, self.step.settings.backend, self._passed, self.step.filters)
            vars(made).update(more)
            return self._masks.setdefault(key, made) if kind is TreeMask else made
        return self._masks[key]

    def given(self, packed: Packed, code: Code, kind: Any = TreeMask, move: Any = None, **more: Any) -> Any:
        """The code to call, and its `(args, kwargs)`."""
        masks = []

        def stand_in(original: Any, spans: Spans) -> Any:
            if not self.attends:
                return original
            masks.append(self.mask(getattr(original, "original", original), spans, kind, **more))
            return masks[-1] if self.config is not None else placeholder(original)

        given, seen = packed.given(stand_in, move), self.step.layout.visibility
        if self.config is not None:
            return code, given
        if not masks and seen.first is None and seen.key_mask is None and seen.last is None:
            masks.append(self.mask(None, self.packer.spans(None, packed.packing), kind, **more))

        def attending(*args: Any, **kwargs: Any) -> Any:
            with PackedSDPA(masks[0] if len(masks) == 1 else None, self._refuse):
                return code(*args, **kwargs)

        return attending, given

    def attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        """Attention where the mask is not one of ours."""
        if self.is_inside and not self.is_stock:
            self._refuse(mask)
        if self.step.filters and not self.is_stock:
            return replaying.attention(self, module, q, k, v, mask, **options)
        return self.stock_attention(module, q, k, v, mask, **options)

    def _refuse(self, mask: object) -> NoReturn:
        """The mask may be one that the layer was given, and that we could not read."""
        reasons = [reason for _, reason in self.packer.unreadable.values()] if mask is not None else []
        raise reasons[0] if reasons else NotRowWise(OWN_MASK)

    def stock_attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        if module is not None:
            return stock_attention(module, q, k, v, stock_mask_for(mask), **options)
        names = {"dropout_p": options["dropout"], "is_causal": options["is_causal"], "scale": options["scaling"]}
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **names).transpose(1, 2), None

    def naming_ours(self) -> AbstractContextManager[Any]:
        """Names our attention in the config; but not for a model with its own, which may choose its code by
        that name.
        """
        return naming_ours(self.config) if self.config is not None and self.attends else nullcontext()

    # Checkpoints run a layer's code again, in the backward.

    def watch(self, result: Any) -> None:
        for x in () if self.is_over or self.step.filters else tensors_in(result):
            if (node := (x.rows if type(x) is LazyBatch else x).grad_fn) is not None:
                node.register_prehook(self._resume)

    def _resume(self, _: object) -> None:
        units.in_backward.now = weakref.ref(self)
        if self._backward_pass != private.backward_pass():
            self._backward_pass, self.is_open, stack = private.backward_pass(), True, ExitStack()
            stack.enter_context(self.naming_ours())
            private.after_backward(weakref.finalize(self, stack.close))  # which is not called after an error
            private.after_backward(functools.partial(setattr, self, "is_open", False))

    # Units.

    def call(self, unit: Unit, args: Any, kwargs: dict[str, Any]) -> Any:
        """A selective checkpoint sees the unit's own ops alone, as probes and the like are not run again."""
        if (mode := private.selective_checkpoint()) is None:
            return self._call(unit, args, kwargs)
        with private.with_mode(mode, False), swapped(vars(self), "_selective", mode):
            return self._call(unit, args, kwargs)

    def _as_itself(self, code: Code, args: Any, kwargs: dict[str, Any]) -> Any:
        if (mode := self._selective) is None:
            return code(*args, **kwargs)
        with private.with_mode(mode, True), swapped(vars(self), "_selective", None):
            return code(*args, **kwargs)

    def _call(self, unit: Unit, args: Any, kwargs: dict[str, Any]) -> Any:
        if unit.kind == "layer":
            self._begin(args, kwargs)
            unit.was_filtered = self.step.filters
            try:
                if self.surveys[unit].is_watched and (self.step.filters or not unit.is_compiled):
                    return self._inside_hooks(unit, self._layer, args, kwargs)
                as_usual = functools.partial(self._layer, unit, None, *args, **kwargs)
                return self.cached.layer(self, unit, (args, kwargs), as_usual) if self.cached else as_usual()
            finally:
                self.layer = None
        if private.have_hooks(unit.chain):
            return self._inside_hooks(unit, self._part, args, kwargs)
        return self._part(unit, unit.module.forward, *args, **kwargs)

    def _inside_hooks(self, unit: Unit, method: Code, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs `method` inside the unit's hooks, which see the batch."""
        (args, kwargs), run = whole((args, kwargs)), functools.partial(method, unit, unit.module.forward)
        return unit.with_forward(lambda *args, **kwargs: whole(run(*args, **kwargs)))(*args, **kwargs)

    def _batch_axis(self, shape: torch.Size) -> int:
        """1 if a layer's input is several streams, [streams, batch, seq, hidden]."""
        if len(shape) != 4 or (tokens := self.packer.request.tokens) is None:
            return 0
        first, second = (shape[i : i + 2] == tokens for i in (0, 1))
        if first and second and self.step.layout.mixes:
            raise Unsupported(f"Centrifuge cannot tell the rows in a layer's input of shape {list(shape)}.")
        return int(second and not first)

    def _begin(self, args: Any, kwargs: dict[str, Any]) -> None:
        if not self.step.layout.shape:
            leaves = pytree.tree_leaves((args, kwargs))
            if any(isinstance(x, Cache) for x in leaves):
                raise Unsupported(
                    "Centrifuge cannot pack layers to which the model gives a KV cache of its own, even in training. "
                    "A later release of transformers may not do that."
                )
            hidden = leaves.pop(next(i for i, x in enumerate(leaves) if isinstance(x, Tensor)))
            self.step.enter(rows := rows_first(hidden, self._batch_axis(hidden.shape)))
            batch = self.step.choice.batch
            skips = bool(self.step.settings.compact) or batch.scored is not None
            self.packer.begin([rows, *leaves], skips, batch.scored, batch.keep)
            if self.cached:
                self.cached.begin(self, [rows, *leaves])

    def compiles(self, unit: Unit) -> bool:
        return unit.is_compiled or self.compiler is not None

    def _compiled(self, code: Code) -> Code:
        def run(*args: Any, **kwargs: Any) -> Any:
            before = private.set_compiler(self.compiler)
            try:
                return code(*args, **kwargs)
            finally:
                private.set_compiler(before)

        return code if self.compiler is None else run

    def _pack(self, unit: Unit, modules: list[nn.Module], code: Code, given: Any, trusted: bool) -> Packed:
        if self.is_over:
            return self.packer.pack(given, self.used[unit], trusted=True)
        packed = self.packer.pack(given, trusted=trusted)
        probing.check(self, unit, modules, code, packed)
        return packed

    def run_packed(self, unit: Unit, run: Callable[[], Any], packing: Packing) -> Any:
        """Expands what the call adds to the model's side outputs, such as router logits."""
        lists = [(x, len(x)) for x in (private.output_collector().get() or {}).values() if isinstance(x, list)]
        self.is_inside = True
        try:
            result = run()
        finally:
            self.is_inside = False
        self.used[unit], self.packer.has_packed = packing, True
        is_in_graph = torch.is_grad_enabled() or not self.has_backward

        def unpack(x: Tensor, rows: Packing = packing) -> Tensor:
            return self.packer.unpack(x, rows, is_in_graph, unit.kind != "part")

        for values, before in lists:
            self.watch(values[before:])
            side = functools.partial(unpack, rows=packing.whole if isinstance(packing, Subset) else packing)
            values[before:] = whole(pytree.tree_map_only(Tensor, side, values[before:]))
        if unit.kind == "layer":
            self.watch(result)
        return unpack(result) if isinstance(result, Tensor) else pytree.tree_map_only(Tensor, unpack, result)

    def on_packed_rows(
        self, unit: Unit, modules: list[nn.Module], code: Code, packed: Packed, has_hooks: bool, mask: Any = TreeMask
    ) -> Any:
        """Runs the module's code on packed rows. With `has_hooks`, its hooks are still to run."""
        if self.step.filters and unit.kind != "tail":
            return replaying.whole(self, unit, modules, code, packed, has_hooks, mask)
        code = unit.stock if has_hooks else code
        code, (args, kwargs) = self.given(packed, self._compiled(code) if unit.kind == "layer" else code, mask)
        return self._as_itself(code, args, kwargs)

    def _whole(self, unit: Unit, modules: list[nn.Module], code: Code, packed: Packed, has_hooks: bool) -> Any:
        run = functools.partial(self.on_packed_rows, unit, modules, code, packed, has_hooks)
        return self.run_packed(unit, run, packed.packing)

    def _layer(self, unit: Unit, forward: Code | None, /, *args: Any, **kwargs: Any) -> Any:
        """`forward` is given if the layer's hooks are running around this call."""
        (modules, hook, is_watched), layout = self.surveys[unit], self.step.layout
        hidden = args[0] if args and isinstance(args[0], Tensor) else tensors_in((args, kwargs))[0]
        axis, code = self._batch_axis(shape := hidden.shape), forward or unit.module.forward
        unit.in_parts |= axis > 0
        if shape[axis : axis + 2] != layout.shape:
            raise Unsupported(f"Centrifuge needs the first layer's rows in every layer, and {unit.name} has others.")
        obstacle = hook or (f"{unit.name} is compiled together with its hooks" if is_watched and not forward else None)
        self.layer = unit
        with refusals(unit.name) if self.step.filters else nullcontext():
            if self.used[unit] is not None if self.is_over else not (unit.in_parts or obstacle):
                try:
                    packed = self._pack(unit, modules, code, (args, kwargs), False)
                except probing.TooLong as reason:
                    obstacle = str(reason)
                except NeedsParts:
                    unit.in_parts = True
                    if self.gathers:
                        raise Restart from None
                except NotRowWise as reason:
                    needs_the_batch = isinstance(reason, Fails) or str(reason) == OWN_MASK
                    if self.step.filters and not needs_the_batch:
                        raise
                    unit.mixes, unit.in_parts, unit.why = True, True, str(reason)
                    if not layout.mixes:
                        raise Restart from None
                else:
                    try:
                        return self._whole(unit, modules, code, packed, forward is None)
                    except NeedsParts:  # as when attention's dropout is turned on
                        unit.in_parts = True
                        raise Restart from None
            return self._on_batch(unit, forward, whole((args, kwargs)), axis, obstacle)

    def _on_batch(self, unit: Unit, forward: Code | None, given: Any, axis: int, obstacle: str | None) -> Any:
        packer, modules, code = self.packer, self.surveys[unit].modules, forward or unit.module.forward
        leaves = pytree.tree_leaves(given)
        masks = [x for x in packer.masks_among(leaves).values() if isinstance(x, Deferred)]
        if not self.is_over:
            packer.stop_sharing(obstacle) if obstacle else packer.admit(tensors_in(leaves)[0], axis, masks)
            self.used[unit], self.attended[unit] = None, packer.packing
            if unit.mixes and (self.step.filters or self.step.layout.packing.saves):
                try:
                    probing.check_causal(self, unit, modules, code, given, axis)
                except NotRowWise as reason:
                    unit.refusal = f"Centrifuge cannot pack {unit.name}: {reason}."
                    raise (reason if self.step.filters else Unsupported(unit.refusal)) from None
            if self.step.filters or packer.packing.saves:
                self.enabled.update(units.parts_of(unit.module, unit.path, True))
        packing, code = self.attended[unit], forward or unit.stock
        if self.step.filters:
            result = replaying.in_parts(self, unit, modules, forward, given, axis)
        else:
            attended = packing if unit.why is None else packer.every_row
            ours = {id(x): self.mask(x, packer.spans(x, attended), BatchMask, packing=attended) for x in masks}
            args, kwargs = mapped(given, lambda x: ours.get(id(x), x))
            with torch.compiler.set_stance("force_eager") if packing.saves and unit.is_compiled else nullcontext():
                result = self._as_itself(code if packing.saves else self._compiled(code), args, kwargs)
        if packer.packing.saves and not self.is_over:
            out = tensors_in(result)[0]
            packer.trust(out) if unit.why is None or not packer.packing.copies else packer.admit(out, axis, ())
        self.watch(result)
        return result

    def _part(self, unit: Unit, forward: Code, /, *args: Any, **kwargs: Any) -> Any:
        """Tries its module whole. If that fails, the modules inside it take its place."""
        (leaves, structure), shape = pytree.tree_flatten((args, kwargs)), self.step.layout.shape
        tensors, modules = [x for x in leaves if isinstance(x, Tensor)], unit.survey()
        flat = [unit.may_be_flat and isinstance(x, Tensor) and x.shape[:-1] == (math.prod(shape),) for x in leaves]
        fits = bool(tensors and shape) and (any(flat[:1]) or (tensors[0].dim() > 2 and tensors[0].shape[:2] == shape))
        if unit.kind == "tail":
            fits = fits and self.packer.packing.saves and self.packer.knows(tensors[0])
        if fits and (
            self.used[unit] is not None
            if self.is_over
            else not (unit.in_parts or hooked_among(modules[1:]) is not None)
        ):
            code, given = forward, cast(Any, (args, kwargs))
            if flat[0]:
                given = [x.unflatten(0, shape) if is_flat else x for x, is_flat in zip(leaves, flat, strict=True)], {}
                code = functools.partial(_flattening, forward, flat, structure)
            trusted = unit.kind == "part" and self.layer is not None and self.layer.why is None
            rewind = random_rewinder(tensors[0].device, self.step.filters and not unit.segment.schedule.checked)
            try:
                packed = self._pack(unit, modules, code, given, trusted)
                return self._whole(unit, modules, code, packed, False)
            except probing.TooLong:
                pass
            except (NotRowWise, NeedsParts) as reason:
                rewind()
                unit.in_parts = True
                if unit.kind == "part" and not any(map(units.has_matrix, modules[1:])):
                    self.step.history.warn_of_work("every row of a module", f"{unit.name} fails on fewer ({reason})")
        if not self.is_over and unit.kind == "part":
            self.used.setdefault(unit, None)
            self.enabled.update(units.parts_of(unit.module, unit.path, False))
        args, kwargs = whole((args, kwargs))
        return self._as_itself(forward, args, kwargs)


def _flattening(forward: Code, flat: list[bool], structure: Any, *leaves: Any) -> Any:
    args, kwargs = structure.unflatten([x.flatten(0, 1) if each else x for x, each in zip(leaves, flat, strict=True)])
    return forward(*args, **kwargs)
