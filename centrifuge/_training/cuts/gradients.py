"""Lets a pass of several calls look like one call to the parameters, and take no more memory."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._training.packing.arguments import walk


def _nodes(tensors: Iterable[Tensor], first_number: int) -> list[Any]:
    """The autograd nodes behind these tensors, back to the one with this number."""

    def is_older(node: Any) -> bool:
        return private.node_number(node) < first_number

    return [node for node in walk([x.grad_fn for x in tensors], is_older) if not is_older(node)]


def _parameter(node: Any) -> nn.Parameter | None:
    """The one whose gradient this node accumulates."""
    x = getattr(node, "variable", None)
    return x if isinstance(x, nn.Parameter) else None


def parameters_behind(tensors: Iterable[Tensor], first_number: int) -> set[nn.Parameter]:
    return {p for p in map(_parameter, _nodes(tensors, first_number)) if p is not None}


def _accumulate(edges: dict[int, nn.Parameter], gradients: tuple[Tensor | None, ...], _: object) -> Any:
    if torch.is_grad_enabled() or not private.accumulates_into_leaves():
        return None
    left = list(gradients)
    for edge, p in edges.items():
        gradient = left[edge]
        if gradient is None or gradient.is_sparse:
            continue
        if p.grad is None:
            p.grad = torch.empty_like(p).copy_(gradient)
        else:
            p.grad += gradient
        left[edge] = None
    return tuple(left)


class Calls:
    """The calls of one pass that have a backward.

    Autograd would hold a later call's gradient for each weight until the first call's came, and so hold a second copy
    of all gradients. Here it goes to `.grad` at once. The hooks of DDP and its like still fire once, at the end.
    """

    def __init__(self) -> None:
        self.parameters: set[nn.Parameter] = set()  # that get a gradient so far
        self._first_number = 0

    def begin(self) -> None:
        torch.clear_autocast_cache()  # a cast weight would belong to two calls
        self._first_number = private.next_node_number()

    def end(self, outputs: list[Tensor]) -> None:
        nodes = _nodes(outputs, self._first_number)
        if self.parameters:
            for node in nodes:
                self._divert(node)
        self.parameters.update(p for p in map(_parameter, nodes) if p is not None)

    def _divert(self, node: Any) -> None:
        edges = {}
        for edge, (parent, _) in enumerate(node.next_functions):
            p = _parameter(parent)
            if p is not None and p in self.parameters and type(p) is nn.Parameter and not private.gradient_hooks(p):
                edges[edge] = p
        if edges:
            node.register_hook(functools.partial(_accumulate, edges))


class WithZeroGradients(torch.autograd.Function):
    """The first tensor. Its backward gives each of the others a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.zeros = [other.new_zeros(()).expand(other.shape) for other in others]
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(zero.contiguous() for zero in ctx.zeros)
