"""Finds a forward pass's state in its autograd graph."""

from torch import Tensor

from centrifuge._training.filtering.step import FilteredStep
from centrifuge._training.packing.arguments import walk
from centrifuge._training.packing.lazy import LazyBatch


def steps_behind(x: Tensor) -> set[FilteredStep]:
    nodes = walk([(x.rows if type(x) is LazyBatch else x).grad_fn], lambda node: hasattr(node, "centrifuge_step"))
    return {node.centrifuge_step for node in nodes if hasattr(node, "centrifuge_step")}


def backward_filter(loss: Tensor, keep: Tensor) -> Tensor:
    """Makes exactly the rows in `keep` ([batch, seq] bool) carry gradient, and returns `loss`.

    Call it between the forward and `backward()` of a model that is patched with a `drop` above 0. It overrides `drop`
    and `select` for that forward. `loss` must have no gradient on any other row: the backward raises if it has.
    A shared row is kept if any of its copies is.
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, such as output.loss; got {type(loss).__name__}")
    steps = steps_behind(loss)
    if not steps:
        raise ValueError(
            "This loss comes from no patched forward pass that can be filtered. backward_filter needs a drop above 0, "
            "whose value it overrides: call centrifuge.patch(model, drop=0.5) and model.train() first, and compute the "
            "loss with gradients enabled. At drop=0, pass keep= to the model instead."
        )
    if len(steps) > 1:
        raise ValueError(
            f"This loss comes from {len(steps)} forward passes, and `keep` describes one. "
            "Call backward_filter on each pass's own loss or logits before you combine them."
        )
    (step,) = steps
    step.choice.override(keep)
    mask = keep.to(step.layout.device)
    if step.layout.packing.copies and (step.layout.packing.any(mask) != mask).any():
        step.history.warn_once(
            "Centrifuge keeps all copies of a shared token if backward_filter keeps one. last_step(model).keep shows "
            "what was kept. To keep them apart, pass keep= to the model, or patch with compact=False."
        )
    return loss
