"""Finds a forward pass's state in its autograd graph."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from centrifuge._training.selection.step import Step


def walk(roots: list[Any], stop: Callable[[Any], bool]) -> Iterator[Any]:
    """Each autograd node behind `roots` once, going no further than those where `stop` holds."""
    pending = list(roots)
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            if not stop(node):
                pending.extend(parent for parent, _ in node.next_functions)


def steps_behind(x: Tensor) -> set[Step]:
    nodes = walk([x.grad_fn], lambda node: hasattr(node, "centrifuge_step"))
    return {node.centrifuge_step for node in nodes if hasattr(node, "centrifuge_step")}


def backward_filter(loss: Tensor, keep: Tensor) -> Tensor:
    """Makes exactly the rows in `keep` ([batch, seq] bool) carry gradient, and returns `loss`.

    Call it between a patched model's forward and `backward()`. It overrides `drop` and `select`
    for that forward. `loss` must have no gradient on any other row: the backward raises if it has.
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, such as output.loss; got {type(loss).__name__}")
    steps = steps_behind(loss)
    if not steps:
        raise ValueError(
            "This loss comes from no patched forward pass. Call centrifuge.patch(model) and model.train() "
            "first, and compute it with gradients enabled."
        )
    if len(steps) > 1:
        raise ValueError(
            f"This loss comes from {len(steps)} forward passes, and `keep` describes one. "
            "Call backward_filter on each pass's own loss or logits before you combine them."
        )
    steps.pop().choice.override(keep)
    return loss
