"""`shared_attention`."""

import torch
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs, check_options
from centrifuge._training.ops.attention import check_inputs, visibility_of
from centrifuge._training.ops.tree import as_rows, tree_attention
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing import copies


def _first_places(index: Tensor, count: int) -> Tensor:
    flat = index.flatten().long()
    newest = torch.cat((flat.new_full((1,), -1), flat)).cummax(0)[0]
    if not count or (flat < -1).any() | (newest.diff() > 1).any() | (newest[-1] != count - 1):
        raise ValueError(f"index must name each of the {count} rows of q, first in the order 0, 1, 2..., or hold -1")
    return torch.nonzero_static(newest.diff(), size=count)[:, 0]


@torch.compiler.disable
def as_tree(index: Tensor, count: int, window: int | None, documents: Tensor | None) -> tuple[Tensor, Tensor, Spans]:
    """The row of each node, the node of each row, and the mask. A row that follows two pasts is two nodes."""
    places = _first_places(index, count)
    real = index >= 0
    seen = visibility_of(real, window, real, documents)
    starts = torch.arange(index.shape[1], device=index.device) == (0 if seen.first is None else seen.first)
    packing = copies.find(copies.Documents(real, starts.expand_as(real), real), [index], {}, least_run=1)[0]
    return packing.take(index)[0], packing.source.flatten()[places], packing.spans(seen, checked=False)[0]


def shared_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    documents: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention for a batch whose sequences share rows, such as a prompt. Each distinct row attends once.

    It does so from its first place. Its key and value stand at all of its places, and get the sum of their gradients.

    Args:
        q: [rows, heads, dim], the distinct rows, in the order in which they first appear.
        k, v: [rows, kv_heads, dim], where kv_heads divides heads.
        index: [batch, seq], the row at each place, or -1 for padding.
        sinks: [heads], logits that take weight and have no value.

    The other arguments are those of `filtered_attention`.
    """
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(f"q, k and v must be [rows, heads, dim]; got {[list(x.shape) for x in (q, k, v)]}")
    q, k, v = (x.transpose(0, 1)[None] for x in autocast_inputs(q, k, v))
    check_inputs(q, k, v)
    check_options(scale, window, softcap)
    if sinks is not None and (sinks.shape, sinks.device) != (q.shape[1:2], q.device):
        raise ValueError(f"sinks must be [{q.shape[1]}] on {q.device}; got {list(sinks.shape)} on {sinks.device}")
    if not isinstance(index, Tensor) or index.dim() != 2 or index.dtype not in (torch.int32, torch.int64):
        raise TypeError("index must be an int32 or int64 tensor [batch, seq], with -1 for padding")
    backends.check_name(backend)
    rows, nodes, spans = as_tree(index.to(q.device), q.shape[2], window, documents)
    q, k, v = (as_rows(x).index_select(0, rows).transpose(0, 1)[None] for x in (q, k, v))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return tree_attention(q, k, v, spans, scale, softcap, sinks, backend)[0].index_select(0, nodes)
