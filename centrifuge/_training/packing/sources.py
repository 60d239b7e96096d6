"""Whether copies of a row may add up their gradients, judged by the graph that computed them.

Equal values are not enough. A parameter with an entry for each sequence may start at zero, and each entry needs the
gradient of its own copy.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._training.packing import copies
from centrifuge._training.packing.arguments import walk
from centrifuge._training.packing.rows import Packing

COPIES_EQUAL = "centrifuge_copies_are_alike"  # in the metadata of a node that has been judged
_ADDITIONS = "AddBackward", "SubBackward"
_PRODUCTS = "MulBackward", "DivBackward"
# Where each takes the rows. Its other inputs are weights, which all rows share.
_WITH_WEIGHTS = {"MmBackward": 0, "AddmmBackward": 1, "NativeLayerNormBackward": 0, "FusedRmsNormBackward": 0}


def _is_judged(node: Any) -> bool:
    return hasattr(node, "packing") or COPIES_EQUAL in node.metadata


class _Graph:
    """Follows only the edges that are not known to treat all copies alike."""

    def __init__(self, packing: Packing, has_own_positions: bool) -> None:
        self.packing = packing
        self.has_own_positions = has_own_positions

    def _is_by_token(self, shape: tuple[int, ...]) -> bool:
        batch, seq = self.packing.shape
        return (len(shape) > 2 and shape[:2] == (batch, seq)) or (len(shape) == 2 and shape[0] == batch * seq)

    def _is_broadcast(self, shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
        """Whether an operand is the same for all copies. Without positions of their own, those are in one column."""
        if len(result) == 2:
            return len(shape) < 2 or shape[0] == 1
        batch, seq = ((1,) * (len(result) - len(shape)) + shape)[:2]
        return batch == 1 and (seq == 1 or not self.has_own_positions)

    def _embeds_copies_alike(self, node: Any) -> bool:
        if (indices := private.embedded_indices(node)) is None:
            return False
        indices = torch.atleast_2d(indices)
        batch, seq = self.packing.shape
        if indices.shape not in ((batch, seq), (1, seq)):
            return False
        return not (self.packing.copies and copies.differs(indices, self.packing.on(indices.device).first))

    def inputs_to_follow(self, node: Any) -> list[Any]:
        edges = [(parent, number) for parent, number in node.next_functions if parent is not None]
        name = node.name().rstrip("0123456789")
        parents = [parent for parent, _ in edges]
        if name == "EmbeddingBackward":
            return [] if self._embeds_copies_alike(node) else parents
        if name in _WITH_WEIGHTS:
            rows, number = node.next_functions[_WITH_WEIGHTS[name]]
            is_by_token = rows is not None and self._is_by_token(private.output_shape(rows, number))
            return [rows] if is_by_token else parents
        if name == "ConvolutionBackward" and (rows := node.next_functions[0][0]) is not None:
            return [rows]
        has_constant = len(edges) < len(node.next_functions)  # which, as a factor, may differ between copies
        if name in _ADDITIONS or (name in _PRODUCTS and not has_constant):
            result = private.output_shape(node, 0)
            if self._is_by_token(result):
                return [edge[0] for edge in edges if not self._is_broadcast(private.output_shape(*edge), result)]
        return parents

    def leaves(self, roots: list[Any]) -> Iterator[Tensor]:
        pending = list(roots)
        seen = set[Any]()
        while pending:
            if (node := pending.pop()) in seen or _is_judged(node):
                continue
            seen.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            else:
                pending += self.inputs_to_follow(node)


def may_differ_between_copies(
    tensors: list[Tensor], packing: Packing, has_unknown_code: bool, makes_leaves: bool, has_own_positions: bool
) -> bool:
    """Whether a trained tensor behind these may have an entry for each copy.

    A library's own code treats copies alike. Behind any other, each parameter must be reached by an op that is known
    to. With `makes_leaves`, the leaves that are no parameters are frozen embeddings, whose gradient nobody reads.
    """
    roots = [torch.autograd.graph.get_gradient_edge(x).node for x in tensors]
    leaves = [node.variable for node in walk(roots, _is_judged) if hasattr(node, "variable")]
    if not makes_leaves and not all(isinstance(x, nn.Parameter) for x in leaves):
        return True
    if not has_unknown_code:
        return False
    return any(isinstance(x, nn.Parameter) for x in _Graph(packing, has_own_positions).leaves(roots))
