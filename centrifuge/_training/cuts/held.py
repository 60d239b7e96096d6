"""A prefix between two micro-batches: the cache and the outputs that it left, and the gradient pending on those."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from centrifuge._training.cuts.inputs import Prefix
from centrifuge._training.cuts.outputs import OutputForm
from centrifuge._training.layers import states
from centrifuge._training.prefixes.cache import PrefixCache
from centrifuge._training.prefixes.plan import Node


class Results(NamedTuple):
    """Of one segment."""

    rows: list[Tensor]  # the hidden states, and each router's logits
    cache: Cache | None  # if another segment goes on from it
    form: OutputForm

    def tensors(self) -> list[Tensor]:
        return [*self.rows, *(() if self.cache is None else states.tensors(self.cache).values())]

    def with_tensors(self, tensors: list[Tensor]) -> "Results":
        """Inverse of `tensors`."""
        count = len(self.rows)
        others = iter(tensors[count:])
        paths = {} if self.cache is None else {path: next(others) for path in states.tensors(self.cache)}
        cache = None if self.cache is None else states.with_tensors(self.cache, paths)
        return Results(tensors[:count], cache, self.form)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, held: "HeldPrefix", values: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.held = held
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.held.add_pending_grad(gradients)
        return None, None, None


class _Flush(torch.autograd.Function):
    """The identity. All tensors go through one node, so a gradient on any of them carries all that is pending."""

    @staticmethod
    def forward(ctx: Any, held: "HeldPrefix", *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.held = held
        ctx.set_materialize_grads(False)
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.held.take_pending_grad(gradients)


class HeldPrefix:
    """`results` come with a graph, which shows which of them learn, and is not kept."""

    def __init__(
        self, cache: PrefixCache, node: Node, prefix: Prefix, results: Results, parameters: set[nn.Parameter]
    ) -> None:
        self.prefix = prefix
        self.parameters = parameters  # that its backward reaches
        self._cache = cache
        self._node = node
        tensors = results.tensors()
        self._learning = [i for i, x in enumerate(tensors) if x.requires_grad]
        self._dtypes = [tensors[i].dtype for i in self._learning]
        self._results: Results | None = results.with_tensors([*map(_compact, tensors)])
        self.hidden = self._results.rows[0]
        self._pending: list[Tensor | None] = [None] * len(self._learning)

    def _replaced(self, results: Results, learning: tuple[Tensor, ...]) -> Results:
        tensors = results.tensors()
        for i, x in zip(self._learning, learning, strict=True):
            tensors[i] = x
        return results.with_tensors(tensors)

    def read(self) -> Results:
        """The results. Their gradient is added to the pending one."""
        assert self._results is not None
        if not self._learning:
            return self._results
        tensors = self._results.tensors()
        anchor = self.hidden.new_empty(0).requires_grad_()
        return self._replaced(self._results, _Read.apply(anchor, self, [tensors[i] for i in self._learning]))

    def drop_values(self) -> None:
        """Frees the cache's tensors, before they are computed again."""
        self._results = None

    def flushed_by(self, results: Results) -> Results:
        """Takes the results of the prefix's second call. Their backward will carry the pending gradient too."""
        if not self._learning:
            return results
        tensors = results.tensors()
        return self._replaced(results, _Flush.apply(self, *(tensors[i] for i in self._learning)))

    def add_pending_grad(self, gradients: tuple[Tensor | None, ...]) -> None:
        self._cache.pending.add(self._node)
        for i, gradient in enumerate(gradients):
            pending = self._pending[i]
            if gradient is None:
                continue
            if pending is None:
                self._pending[i] = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
            else:
                pending += gradient

    def take_pending_grad(self, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """Returns it with these added. None is pending afterwards."""
        self.add_pending_grad(gradients)
        self._cache.pending.discard(self._node)
        sums = self._pending
        self._pending = [None] * len(sums)
        return [None if x is None else x.to(dtype) for x, dtype in zip(sums, self._dtypes, strict=True)]


def _compact(x: Tensor) -> Tensor:
    """A window's keys are a view of all keys, which should not stay in memory."""
    x = x.detach()
    return x.clone() if x.untyped_storage().nbytes() > x.nbytes else x


@contextmanager
def same_dropout(cache: PrefixCache, node: Node) -> Iterator[None]:
    """A prefix is computed twice, and must draw the same numbers both times."""
    gpus = sorted({p.device.index for p in cache.state.snapshot.parameters if p.is_cuda})
    seed = hash((cache.seed, node.number))
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(seed)
        yield


def _never_loaded(_: None) -> Tensor:
    raise AssertionError("the call that fills a cache has no backward")


def without_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """Autograd builds its graph, and saves no tensor for it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, _never_loaded)
