"""A filtered layer that runs on the batch. Its parts and its attention are replayed, each on its own.

What lies between those, such as a convolution or a hook, runs on all rows under ordinary autograd.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from centrifuge._hf.interface import engaged
from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._runtime.sharding import splits_rows
from centrifuge._training.filtering import gates
from centrifuge._training.filtering.recording import TapedMask, offloading, published, repeatable
from centrifuge._training.filtering.replay.node import Role
from centrifuge._training.filtering.replay.replay import Blank, take_tensors
from centrifuge._training.filtering.replay.segment import (
    SPLIT_ACROSS_RANKS,
    ToRecord,
    refuse_backward_hooks,
    segment_of,
)
from centrifuge._training.filtering.replay.tape import ReplayError
from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.attention import InPlaceOfSDPA, OwnAttention, Route, as_stock, check_causal
from centrifuge._training.layers.unit import running
from centrifuge._training.packing.arguments import tensors_in, writes_to
from centrifuge._training.probe.facts import Behaviour
from centrifuge._training.strategies.context import Call, Context

_NO_WEIGHTS = nn.Module()
_ONLY_ATTENDS = Behaviour(attentions=1, results=1)


class GatedLayer:
    """One call of such a layer. If it `recomputes`, a checkpoint of ours runs all of it again in the backward."""

    def __init__(self, context: Context, step: FilteredStep, call: Call, recomputes: bool) -> None:
        self.context = context
        self.step = step
        self.unit = call.unit
        self.recomputes = recomputes and torch.is_grad_enabled()
        self._code = repeatable(context, call.unit, call.forward)
        self._driver = running.get()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        unit = self.unit
        refuse_backward_hooks(unit.modules)
        (hidden, *others), blank = take_tensors(parallelism.on_device_of(unit.module, (args, kwargs)))
        if splits_rows(hidden):
            raise ReplayError(SPLIT_ACROSS_RANKS)
        hidden = gates.detached_where_dropped(hidden, self.context.batch_axis(unit), self.step, unit.name)
        run = functools.partial(self._run, blank)
        with offloading(unit, self.step.history) if self.recomputes else nullcontext():
            result = checkpoint(run, hidden, *others, use_reentrant=False) if self.recomputes else run(hidden, *others)
        return published(self._through_exit(result))

    def _run(self, blank: Blank, *tensors: Tensor) -> tuple[Any, Any]:
        with self._intercepting():
            has_written, result = writes_to(self._code, *blank.filled(tensors))
        if has_written:
            raise ReplayError("it writes to a list or a dict among its arguments")
        return result

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Takes the calls of the layer's parts and its attention, in the checkpoint's second run too."""
        with ExitStack() as stack:
            stack.callback(running.reset, running.set(self._driver))
            if self.context.facts.route is Route.SDPA:
                stack.enter_context(InPlaceOfSDPA(self._attention))
            elif self.context.facts.route is Route.INTERFACE:
                stack.enter_context(engaged(self.context.config, self._attention, OwnAttention))
            yield

    def _through_exit(self, result: tuple[Any, Any]) -> Any:
        leaves, structure = pytree.tree_flatten(result)
        places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        if not places:
            return result
        layer = gates.ExitOf(
            self.unit.name,
            batch_axis=self.context.batch_axis(self.unit),
            own_outputs=sum(x.requires_grad for x in tensors_in(result[0])),
            is_hooked=private.have_hooks(self.unit.modules[1:]),
        )
        for place, x in zip(places, gates.Exit.apply(self.step, layer, *(leaves[i] for i in places)), strict=True):
            leaves[place] = x
        return structure.unflatten(leaves)

    def _attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        context = self.context
        if context.is_in_packed_call:
            context.binder.refuse(mask)
        if not q.shape[:3:2] == k.shape[:3:2] == self.step.layout.shape:
            raise ReplayError("its attention takes keys from another sequence, as cross-attention does")
        check_causal(module, mask, options)
        if not context.forward_finished:
            context.packer.check_on_batch(None, masks=[mask])
            if not context.packer.packing.saves:
                context.attention_rows[self.unit] = context.packer.every_row
        if options.get("dropout"):
            return self._attention_with_dropout(module, q, k, v, mask, **options)

        rows = context.attention_rows[self.unit]
        taped = TapedMask(context.tree_mask(mask, context.packer.spans(mask, rows)).to(q.device))
        sinks = options.pop("s_aux", None)

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Any]:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return taped.attend(module, q, k, v, s_aux=sinks, **options)[0], ()

        packed = [rows.take(x.transpose(1, 2)) for x in (q, k, v)]
        segment = segment_of(self.unit, f"the attention of {self.unit.name}", Role.PART)
        out, _ = segment.run(ToRecord([_NO_WEIGHTS], attend, ((*packed, sinks), {}), rows, _ONLY_ATTENDS), self.step)
        return rows.expand(out), None

    def _attention_with_dropout(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        """Only the stock kernel draws the stock numbers."""
        self.step.history.warn_once(
            "Centrifuge leaves attention on all tokens, because it has dropout. The rest of each layer skips the "
            "dropped ones. Set the model's attention dropout to 0, and attention skips them too."
        )
        k, v = (gates.detached_where_dropped(x.transpose(1, 2), 0, self.step, "attention") for x in (k, v))
        return as_stock(module, q, k.transpose(1, 2), v.transpose(1, 2), mask, **options)
