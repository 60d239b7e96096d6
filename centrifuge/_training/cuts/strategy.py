"""The strategy that calls the backbone once for each segment. The model's own code and attention do all the work."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._training.cuts import calls, gradients, held, outputs
from centrifuge._training.cuts.calls import CachedCall
from centrifuge._training.cuts.held import HeldPrefix, Results
from centrifuge._training.cuts.inputs import IDS, keywords_of
from centrifuge._training.cuts.offer import KINDS, Cuts, Job, Kind, Offer
from centrifuge._training.cuts.outputs import OutputForm
from centrifuge._training.cuts.schedule import LEAST_WIDTH, Segment
from centrifuge._training.layers import parallelism, states
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.ops.visibility import Visibility
from centrifuge._training.packing.request import Request
from centrifuge._training.prefixes import media
from centrifuge._training.prefixes.outputs import check_backward, check_recomputed
from centrifuge._training.strategies.context import Context
from centrifuge._training.strategies.strategy import Strategy


class Cut(Strategy):
    """The first micro-batch with a prefix fills the cache, later ones read it, and the last computes it again."""

    _backbone: Code

    def __init__(self, context: Context, offer: Offer) -> None:
        super().__init__(context)
        self._offer = offer
        self._structure = context.survey.structure
        self._checkpointed = calls.checkpoint_functions(self._structure) if context.has_backward else {}
        self._calls = gradients.Calls()
        self._results: dict[Segment, Results] = {}
        self._idle: list[Tensor] = []  # the outputs of calls that are made for their collectives alone

    def takes(self, unit: Unit) -> bool:
        return False  # each call intercepts the layers itself

    def forward(self, backbone: Code, request: Request) -> Any:
        self._backbone = backbone
        cuts = self._offer.cuts
        with torch.compiler.set_stance("force_eager"):
            output = self._whole(request) if cuts is None else self._in_segments(cuts, request)
        # The backward keeps this object, and must not keep the caller's tensors or the caches with it.
        self._offer = Offer()
        self._results = {}
        self._idle = []
        return output

    # Calls.

    def _call(self, kwargs: dict[str, Any], job: Job) -> calls.Result:
        if job is Job.FILL:
            torch.clear_autocast_cache()
            with held.without_activations():
                result = CachedCall(self._structure, {}).run(self._backbone, kwargs)
            torch.clear_autocast_cache()  # whose casts have a graph that cannot run
            return result
        self._calls.begin()
        result = CachedCall(self._structure, self._checkpointed).run(self._backbone, kwargs)
        self._calls.end([result.output[0]])
        return result

    def _idle_calls(self, kind: Kind, request: Request) -> None:
        for _ in range((self._offer.idle_calls or {}).get(kind, 0)):
            output = self._call(self._idle_keywords(kind, request) | {"use_cache": False}, kind.job).output
            if kind.job is Job.COMPUTE:
                self._idle.append(output[0])

    def _idle_keywords(self, kind: Kind, request: Request) -> dict[str, Any]:
        """The least that goes through the same modules."""
        given = keywords_of(request, self._backbone)
        cuts = self._offer.cuts
        if not (kind.has_images and media.among(given)):
            return {IDS: given[IDS].new_zeros(1, LEAST_WIDTH)}
        if cuts is None:
            return given
        number = next(i for i, own in enumerate(cuts.inputs.media) if own)
        segment = Segment([[number]], 0, max(cuts.inputs.sequences[number].least_cut, LEAST_WIDTH))
        return cuts.inputs.for_segment(segment, cuts.proof.counts_positions)

    def _with_zero_gradients(self, hidden: Tensor, parameters: set[Any]) -> Tensor:
        others = [x for x in (*self._idle, *parameters) if x.requires_grad]
        return gradients.WithZeroGradients.apply(hidden, *others) if others else hidden

    def _whole(self, request: Request) -> Any:
        """For a rank whose own batch is not cut, while other ranks' are."""
        given = keywords_of(request, self._backbone)
        output: Any = None
        for kind in KINDS:
            if kind == Kind(Job.COMPUTE, bool(media.among(given))):
                output = self._call(given, Job.COMPUTE).output
            self._idle_calls(kind, request)
        output[next(iter(output))] = self._with_zero_gradients(output[0], set())
        return output

    # Segments.

    def _in_segments(self, cuts: Cuts, request: Request) -> Any:
        for segment, job in cuts.jobs.items():
            if job is Job.READ:
                self._results[segment] = self._held(cuts, segment).read()
        for kind in KINDS:
            for segment in cuts.of_kind(kind):
                run = self._fill if kind.job is Job.FILL else self._compute
                self._results[segment] = run(cuts, segment)
            self._idle_calls(kind, request)
        if cuts.turn is not None:
            cuts.turn.record([x.node for x, job in cuts.jobs.items() if job is Job.FILL and x.node is not None])
        return self._output(cuts)

    def _held(self, cuts: Cuts, segment: Segment) -> HeldPrefix:
        assert cuts.turn is not None
        assert segment.node is not None
        return cuts.turn.cache.prefixes[segment.node]

    def _run(self, cuts: Cuts, segment: Segment, job: Job) -> Results:
        kwargs = cuts.inputs.for_segment(segment, cuts.proof.counts_positions)
        parent = segment.parent
        leaves_cache = segment.leaves_cache or cuts.returns_cache
        kwargs["use_cache"] = leaves_cache or parent is not None
        if parent is not None:
            cache = self._results[parent].cache
            kwargs[cuts.proof.cache_keyword] = states.with_rows(cache, segment.parent_rows(), len(parent.rows))
        with ExitStack() as stack:
            if cuts.turn is not None and segment.node is not None:
                stack.enter_context(held.same_dropout(cuts.turn.cache, segment.node))
            output, cache = self._call(kwargs, job)
        rows = outputs.rows_of(output, len(segment.rows) * segment.width)
        return Results(rows, cache if leaves_cache else None, OutputForm.of(output))

    def _fill(self, cuts: Cuts, segment: Segment) -> Results:
        assert cuts.turn is not None
        assert segment.node is not None
        cache = cuts.turn.cache
        first_number = private.next_node_number()
        results = self._run(cuts, segment, Job.FILL)
        parameters = gradients.parameters_behind(results.rows[:1], first_number)
        prefix = cuts.inputs.prefix(segment.rows[0][0], segment.stop)
        cache.prefixes[segment.node] = HeldPrefix(cache, segment.node, prefix, results, parameters)
        return self._held(cuts, segment).read()

    def _compute(self, cuts: Cuts, segment: Segment) -> Results:
        if cuts.turn is None or segment.node not in cuts.turn.cache.held:
            return self._run(cuts, segment, Job.COMPUTE)
        prefix = self._held(cuts, segment)
        prefix.drop_values()
        results = self._run(cuts, segment, Job.COMPUTE)
        real = torch.from_numpy(cuts.inputs.real[cuts.inputs.sequences[segment.rows[0][0]].places(segment.stop)])
        real = real[segment.start :].to(prefix.hidden.device)
        check_recomputed(results.rows[0][real], prefix.hidden[real], self.context.step.history)
        return prefix.flushed_by(results)

    # The output.

    def _left_without_gradient(self, cuts: Cuts) -> set[Any]:
        """DDP waits for the gradient of each parameter, also of a tower that this micro-batch has not called."""
        if not has_other_ranks() or parallelism.is_sharded_model(self._structure.modules[0]):
            return set()
        read = [self._held(cuts, x) for x, job in cuts.jobs.items() if job is not Job.COMPUTE]
        return set().union(*(prefix.parameters for prefix in read)) - self._calls.parameters

    def _output(self, cuts: Cuts) -> Any:
        results = [self._results[segment] for segment in cuts.jobs]
        device = results[0].rows[0].device
        arrangement = outputs.arrange(cuts.inputs, list(cuts.jobs), device)
        by_field = zip(*(each.rows for each in results), strict=True)
        hidden, *routers = (arrangement.packed(list(parts)) for parts in by_field)
        hidden = self._with_zero_gradients(hidden, self._left_without_gradient(cuts))
        if cuts.turn is not None:
            check = functools.partial(check_backward, cuts.turn.cache, cuts.turn.turn)
            for x in (hidden, *routers):
                if x.requires_grad:
                    x.register_hook(check)

        packing = arrangement.packing
        self._note_rows(cuts, arrangement)
        hidden = self.context.packer.unpack(hidden, packing, is_in_graph=True, leaves_layer=True)
        output = results[0].form.filled(hidden, [packing.expand(x, checked=True) for x in routers])
        if cuts.returns_cache:
            last = list(cuts.jobs)[-1]
            every_sequence = Segment([[i] for i in range(len(cuts.inputs.sequences))], last.stop, last.stop, last)
            output[cuts.proof.cache_keyword] = states.with_rows(
                results[-1].cache, every_sequence.parent_rows(), len(last.rows)
            )
        return output

    def _note_rows(self, cuts: Cuts, arrangement: outputs.Arrangement) -> None:
        """For the head, which runs on the distinct rows, and for `last_step`."""
        context = self.context
        packing = arrangement.packing
        context.step.enter(torch.empty(*packing.shape, 0, device=packing.device))
        layout = context.step.layout
        layout.packing = context.packer.packing = packing
        layout.visibility = Visibility(None, torch.from_numpy(cuts.inputs.real).view(packing.shape).to(packing.device))
        layout.mixes = True
        layout.reused_rows = sum(x.width for x, job in cuts.jobs.items() if job is Job.READ)
        layout.computed_padding = min(sum(len(x.rows) * x.width for x in cuts.jobs) - packing.count, packing.skipped)
