"""Under filtering, a packed call is recorded as one segment, and a layer in parts gets a gate at each end."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from centrifuge._hf.interface import engaged
from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._runtime.sharding import splits_rows
from centrifuge._runtime.swapping import swapped
from centrifuge._training.filtering.replay import gates, guard
from centrifuge._training.filtering.replay.call import Arguments, Forward
from centrifuge._training.filtering.replay.tape import ReplayError
from centrifuge._training.model import stacks, units
from centrifuge._training.model.attention import InPlaceOfSDPA, OwnAttention, check_causal
from centrifuge._training.model.units import Code, Unit
from centrifuge._training.packing.arguments import tensors_in, writes_to
from centrifuge._training.packing.packer import Packed

if TYPE_CHECKING:
    from centrifuge._training.model.running import Running

_NO_WEIGHTS = nn.Module()


def _isolated(now: "Running", modules: list[nn.Module], code: Code) -> Forward:
    """Runs a module's code with our attention and no checkpoint, and returns its side outputs too."""
    collecting, checkpoints, naming_ours = (
        private.output_collector(),
        stacks.checkpoints_among(modules),
        now.naming_ours,
    )
    keys = [key for key in collecting.get() or {} if "hidden_states" not in key]

    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        outer = collecting.set(side := {key: list[Tensor]() for key in keys})
        try:
            with (
                naming_ours(),
                swapped(vars(modules[0]), "gradient_checkpointing", False),
                stacks.without_checkpoints(checkpoints),
            ):
                return code(*args, **kwargs), side
        finally:
            collecting.reset(outer)

    return forward


def _published(result: tuple[Any, Any]) -> Any:
    for key, values in result[1].items():
        if values:
            private.output_collector().get()[key].extend(values)
    return result[0]


def whole(
    now: "Running", unit: Unit, modules: list[nn.Module], code: Code, packed: Packed, has_hooks: bool, mask: Any
) -> Any:
    recompute = unit.kind == "layer" and not now.recomputed.isdisjoint(modules)
    code, (args, kwargs) = now.given(packed, code, mask)

    def record(*args: Any, **kwargs: Any) -> Any:
        arguments, forward = (
            Arguments.of(*stacks.on_device_of(unit.module, (args, kwargs))),
            _isolated(now, modules, code),
        )
        with stacks.offloading(unit.module, now.step.history) if recompute else nullcontext():
            return _published(unit.segment.run(modules, forward, arguments, now.step, packed.packing, recompute))

    return (unit.with_forward(record) if has_hooks else record)(*args, **kwargs)


def attention(now: "Running", module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
    """The attention of a layer that runs in parts, recorded as one more of them."""
    step, packer, layer = now.step, now.packer, now.layer
    if layer is None:
        raise ReplayError(f"{type(module).__name__} attends outside the decoder layers")
    if not q.shape[:3:2] == k.shape[:3:2] == step.layout.shape:
        raise ReplayError("its attention takes keys from another sequence, as cross-attention does")
    check_causal(module, mask, options)
    if not now.is_over:
        packer.spans(mask)
        now.attended[layer] = packer.packing if layer.why is None else packer.every_row
    if options.get("dropout"):  # the stock kernel draws the stock numbers
        step.history.warn_once(
            "Centrifuge leaves attention on all rows, as it has dropout; the rest of each layer shrinks. "
            "With the model's attention dropout at 0, attention shrinks too."
        )
        k, v = (gates.detached_where_dropped(x.transpose(1, 2), 0, step, "attention").transpose(1, 2) for x in (k, v))
        return now.stock_attention(module, q, k, v, mask, **options)
    packing, sinks = now.attended[layer], options.pop("s_aux", None)
    tree = now.mask(mask, packer.spans(mask, packing)).to(q.device)

    def code(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Any, Any]:
        return tree.attend(module, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), s_aux=sinks, **options)[
            0
        ], ()

    rows = Arguments.of((*(packing.take(x.transpose(1, 2)) for x in (q, k, v)), sinks), {})
    return packing.expand(layer.attention.run([_NO_WEIGHTS], code, rows, step, packing)[0]), None


@contextmanager
def _resumed(now: "Running", unit: Unit, attends: bool) -> Iterator[None]:
    """Brings the pass's state back, for a checkpoint's second run."""
    with ExitStack() as stack:
        stack.callback(units.running.reset, units.running.set(now))
        stack.enter_context(swapped(vars(now), "is_open", True))
        stack.enter_context(swapped(vars(now), "layer", unit))
        if now.config is None:
            stack.enter_context(InPlaceOfSDPA(now.attention))
        elif attends:
            stack.enter_context(engaged(now.config, now.attention, OwnAttention))
        yield


def in_parts(now: "Running", unit: Unit, modules: list[nn.Module], forward: Code | None, given: Any, axis: int) -> Any:
    """What lies between the parts, such as a convolution or a hook, runs on the batch under ordinary autograd."""
    step, code = now.step, _isolated(now, modules, forward or unit.module.forward)
    guard.refuse_backward_hooks(modules)

    def gated(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(*stacks.on_device_of(unit.module, (args, kwargs)))
        (hidden, *others), blank = arguments.tensors, arguments._replace(tensors=[], given=((), {}))
        if splits_rows(hidden):
            raise ReplayError("its tokens are split across ranks, as in sequence parallelism; turn that off")

        def call(*tensors: Tensor) -> tuple[Any, Any]:
            args, kwargs = blank.rebuilt(tensors)
            with _resumed(now, unit, now.attends):
                has_written, result = writes_to(code, args, kwargs)
            if has_written:
                raise ReplayError("it writes to a list or a dict among its arguments")
            return result

        recompute = torch.is_grad_enabled() and not now.recomputed.isdisjoint(modules)
        with stacks.offloading(unit.module, step.history) if recompute else nullcontext():
            run = functools.partial(checkpoint, call, use_reentrant=False) if recompute else call
            result = run(gates.detached_where_dropped(hidden, axis, step, unit.name), *others)
        leaves, structure = pytree.tree_flatten(result)
        if places := [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]:
            own = sum(x.requires_grad for x in tensors_in(result[0]))
            hooked = private.have_hooks(modules[1:])  # a hook may put a loss on any row
            outputs = gates.Exit.apply(step, unit.name, axis, own, hooked, *(leaves[i] for i in places))
            for i, x in zip(places, outputs, strict=True):
                leaves[i] = x
        return _published(structure.unflatten(leaves))

    return (gated if forward else unit.with_forward(gated))(*given[0], **given[1])
