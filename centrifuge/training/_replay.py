"""One call of a layer, kept so that it can be run again on some of its rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from centrifuge.ops._rows import Rows
from centrifuge.training._player import Player
from centrifuge.training._tape import CHANGED, Record, ReplayError

# The layer's own result, and whatever else it publishes, such as router logits.
Forward = Callable[..., tuple[Any, Any]]


@contextmanager
def swapped(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    missing = object()
    before, table[name] = table.get(name, missing), value
    try:
        yield
    finally:
        if before is missing:
            del table[name]
        else:
            table[name] = before


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


class Call:
    """Holds no activation: those come back through `save_for_backward`, where hooks can move them."""

    def __init__(self, module: nn.Module, forward: Forward, arguments: Any, hidden: Tensor) -> None:
        self.forward, self.shape = forward, tuple(hidden.shape[:2])
        leaves, self._structure = pytree.tree_flatten(arguments)
        self._other_leaves = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
        self._modes = [(m, m.training) for m in module.modules()]
        self._slots = [(m, name, p) for m, _ in self._modes for name, p in m._parameters.items() if p is not None]
        self.parameters = list({id(p): p for _, _, p in self._slots}.values())
        self.numbering = {id(p): i for i, p in enumerate(self.parameters)}
        self._versions = [p._version for p in self.parameters]
        self.trained: list[Tensor] = []  # the parameters that the forward pass reached
        self.constants: set[float] = set()  # the numbers that it computed with
        kind = hidden.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def token_axis(self, x: Tensor) -> int | None:
        """Where an argument has an entry for each token. Position tables come in three layouts."""
        batch, seq = self.shape
        if x.dim() > 1 and x.shape[1] == seq and x.shape[0] in (1, batch):
            return 1
        if x.requires_grad:
            return None
        if x.shape[:1] == (seq,):
            return 0
        return 2 if x.dim() == 4 and x.shape[2] == seq and x.shape[0] in (1, batch) else None

    def _on_rows(self, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """A leaf with the kept rows of an argument, and the view of it that the layer gets."""
        axis, source = self.token_axis(x), x.detach()
        if axis is not None:
            source = source[None] if axis == 0 else source.transpose(1, axis)
            source = rows.gather(source.expand(self.shape[0], *source.shape[1:]))
        source.requires_grad_(x.requires_grad)
        with torch.enable_grad():
            return source, source[None].transpose(1, axis) if axis else source.view_as(source)

    def output_rows(self, x: Tensor) -> Tensor:
        if x.shape[:2] == self.shape and x.dim() > 2:
            return x
        if x.dim() > 1 and len(x) == self.shape[0] * self.shape[1]:
            return x.unflatten(0, self.shape)
        raise ReplayError(f"it returns a tensor of shape {list(x.shape)}, which has no row for each token")

    def replay(
        self,
        inputs: Sequence[Tensor],
        records: dict[Hashable, Record],
        rows: Rows,
        player: Callable[..., Player] = Player,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the layer on `rows`. Returns its outputs, and its inputs as leaves."""
        if self._versions != [p._version for p in self.parameters]:
            raise ReplayError("a parameter was changed in place after the forward pass; step after the backward")
        if not all(p.requires_grad for p in self.trained):
            raise ReplayError(CHANGED)
        sources, given = zip(*(self._on_rows(x, rows) for x in inputs), strict=True)
        remaining = iter(given)
        leaves = [
            self._other_leaves[i] if i in self._other_leaves else next(remaining)
            for i in range(self._structure.num_leaves)
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with ExitStack() as stack:
            for module, name, p in self._slots:
                if module._parameters[name] is not p:
                    stack.enter_context(swapped(module._parameters, name, p))
            for module, training in self._modes:
                if module.training != training:
                    stack.enter_context(swapped(vars(module), "training", training))
            with (
                torch.enable_grad(),
                torch.autocast(*self.autocast, cache_enabled=False),
                player(rows, self.numbering, records) as tape,
            ):
                outputs = tensors_in(self.forward(*args, **kwargs))
        if tape.unplayed or not tape.constants <= self.constants:
            raise ReplayError(CHANGED)
        return outputs, list(sources)

    def gradients(self, outputs: list[Tensor], seeds: list[Tensor], sources: list[Tensor]) -> tuple[Tensor, ...]:
        """Of `sources`, then of `self.trained`, whose hooks wait for the outer backward to fire them."""
        hooks = [(table, dict(table)) for p in self.trained if (table := p._backward_hooks)]
        try:
            for table, _ in hooks:
                table.clear()
            return torch.autograd.grad(outputs, [*sources, *self.trained], seeds, materialize_grads=True)
        finally:
            for table, entries in hooks:
                table.update(entries)
