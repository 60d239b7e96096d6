"""The state of one pass through the layers, and the record of one intercepted call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._hf.interface import engaged, naming_ours, stock_name
from centrifuge._hf.masks import DeferredMask
from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._training.layers.attention import MaskBinder, OwnAttention, Route, TreeMask, as_stock
from centrifuge._training.layers.survey import Survey
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.arguments import Arguments, rows_first
from centrifuge._training.packing.packer import Packer, PackingRules
from centrifuge._training.packing.request import Request
from centrifuge._training.packing.rows import Packing
from centrifuge._training.probe.facts import Facts
from centrifuge._training.step import Step


class Call(NamedTuple):
    """A module's call, as the model made it."""

    unit: Unit
    arguments: Arguments
    forward: Code  # the module's own code
    has_hooks_to_run: bool  # or else they are running around this call, or there are none
    rows: Packing | None = None  # on which to run it, if a wrapper has picked others than the packer's

    @property
    def code(self) -> Code:
        """All that is still to run."""
        return self.unit.stock if self.has_hooks_to_run else self.forward


class Context:
    """`compiler` is `torch.compile`'s, if the whole model is compiled."""

    def __init__(
        self, step: Step, survey: Survey, facts: Facts, request: Request, rules: PackingRules, compiler: Any
    ) -> None:
        self.step = step
        self.survey = survey
        self.facts = facts
        self.compiler = compiler
        self.config = survey.structure.config
        self.layers = frozenset(survey.structure.layers)
        self.packer = Packer(step.layout, step.history, request, rules)
        self.binder = MaskBinder(self.packer, facts.route)
        self.returns_hidden_states = request.returns_hidden_states
        self.has_backward = torch.is_grad_enabled()
        self.made_masks: list[DeferredMask] = []  # by the model, so far

        # A checkpoint runs a layer again in the backward. That call must take the same rows as the first.
        self.forward_finished = False  # so any call now is such a second one
        self.rows_used: dict[Unit, Packing | None] = {}  # None: it ran on the batch
        self.attention_rows: dict[Unit, Packing] = {}  # of a layer that ran on the batch

        self.is_in_packed_call = False
        self.selective_checkpoint: Any = None  # the dispatch mode of one, while the driver has set it aside
        self._has_our_attention = False
        self._passed = frozenset(request.kwargs if self.config is not None else ())
        self._tree_masks: dict[tuple[int, int], TreeMask] = {}

    def enter_first_layer(self, unit: Unit, arguments: Arguments) -> None:
        """Finds the distinct rows."""
        step = self.step
        leaves = pytree.tree_leaves(arguments)
        place = next(i for i, x in enumerate(leaves) if isinstance(x, Tensor))
        hidden = rows_first(leaves.pop(place), self.batch_axis(unit))
        step.enter(hidden)
        skips_padding = bool(step.settings.compact) or step.batch.scored is not None
        self.packer.begin([hidden, *leaves], skips_padding, step.batch.scored, step.batch.keep)

    def batch_axis(self, layer: Unit) -> int:
        return self.facts.batch_axes.get(layer, 0)

    # Attention.

    @contextmanager
    def our_attention(self) -> Iterator[None]:
        """Around the backbone, so that it makes its masks for us to read."""
        if self.facts.route is not Route.INTERFACE:
            yield
            return
        self._has_our_attention = True
        with engaged(self.config, self._attention, OwnAttention) as self.made_masks:
            yield

    def naming_ours(self) -> AbstractContextManager[Any]:
        """Around a layer that runs again after the pass, so that its attention goes to its mask."""
        return naming_ours(self.config) if self._has_our_attention else nullcontext()

    def _attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        """Attention that comes without a mask of ours."""
        if self.is_in_packed_call:
            self.binder.refuse(mask)
        return as_stock(module, q, k, v, mask, **options)

    def _avoids_sdpa(self) -> bool:
        """Whether plain sequences go to our kernel too.

        Eager attention has a second derivative. And with `compact=True` a pass may score what another trains on: on a
        CPU, our kernel rounds a sequence alike in any batch.
        """
        is_eager = self.config is not None and stock_name(self.config) == "eager"
        return is_eager or (bool(self.step.settings.compact) and self.step.layout.device.type == "cpu")

    def tree_mask(self, original: object, spans: Spans) -> TreeMask:
        """All layers with one mask share it."""
        key = id(original), id(spans)
        if key not in self._tree_masks:
            if self._avoids_sdpa():
                spans = spans._replace(sequences=0)
            self._tree_masks[key] = TreeMask(
                original, self._passed, spans, self.step.settings.backend, self.packer.rules.group
            )
        return self._tree_masks[key]

    # Running a module's code.

    def compiled(self, code: Code) -> Code:
        """Hands the whole model's compiler to a layer."""
        if self.compiler is None:
            return code

        def run(*args: Any, **kwargs: Any) -> Any:
            before = private.set_compiler(self.compiler)
            try:
                return code(*args, **kwargs)
            finally:
                private.set_compiler(before)

        return run

    def invoke(self, code: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a module's own code. A selective checkpoint sees that, and none of our packing."""
        mode = self.selective_checkpoint
        if mode is None:
            return code(*args, **kwargs)
        self.selective_checkpoint = None
        try:
            with private.with_mode(mode, True):
                return code(*args, **kwargs)
        finally:
            self.selective_checkpoint = mode
