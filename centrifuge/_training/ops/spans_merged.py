"""Attention over a tree by PyTorch's flash kernels. Arguments are as in `spans_reference`.

A node is a run of rows with no fork. Each node's keys meet its subtree's queries in one call, and the calls are merged
by their log-sum-exp. The backward gives the merged output and log-sum-exp to the same calls. A CPU makes a call for
each node. A GPU makes one variable-length call in which each node sees itself, and one for each depth of the tree.
"""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels._derived import derived


class _Call(NamedTuple):
    queries: slice | Tensor
    keys: slice | Tensor
    is_first: bool  # for all of its queries
    runs: tuple[Any, ...] = ()  # on a GPU: the boundaries of the queries and of the keys, and the longest of each


def _nodes(spans: Spans) -> list[tuple[int, int, int, int]] | None:
    first, stop = spans.bounds
    ends = spans.ends
    if len(first) != len(ends):  # some keys are cached
        return None
    row = torch.arange(len(ends), device=ends.device)
    is_root = torch.cat((row[:1], ends.cummax(0).values[:-1])) <= row
    is_tree = ((stop == row + 1) & (ends > row) & (first <= (row * is_root).cummax(0).values)).all()
    if not (ends := (ends * is_tree).cpu())[0]:
        return None
    nodes = []
    start = 0
    ancestors = list[int]()
    for end, count in zip(*(x.tolist() for x in ends.unique_consecutive(return_counts=True)), strict=True):
        ancestors = [each for each in ancestors if each > start]
        nodes.append((start, start + count, end, len(ancestors)))
        start = start + count
        ancestors = [*ancestors, end]
    return nodes


def nodes(spans: Spans) -> list[tuple[int, int, int, int]] | None:
    """Each one's start, stop, subtree's end and depth. None with windows, blocks or masked keys. It waits once."""
    return derived(spans.bounds, "nodes", lambda: _nodes(spans))


def _runs(device: torch.device, *sides: list[tuple[int, int]]) -> tuple[Any, ...]:
    lengths = [[stop - start for start, stop in side] for side in sides]
    edges = (torch.tensor([0, *itertools.accumulate(x)], dtype=torch.int32).to(device) for x in lengths)
    return *edges, *map(max, lengths)


def _plan(spans: Spans) -> list[_Call]:
    found = nodes(spans)
    device = spans.ends.device
    assert found is not None
    if spans.ends.is_cpu:  # its causal mask starts at the top left, so the subtree sees the whole node
        return [_Call(slice(start, end), slice(start, stop), not depth) for start, stop, end, depth in found]
    own = [node[:2] for node in found]
    by_depth = defaultdict(list)
    calls = [_Call(slice(None), slice(None), True, _runs(device, own, own))]
    for start, stop, end, depth in (node for node in found if node[2] > node[1]):
        by_depth[depth].append(((stop, end), (start, stop)))
    for pairs in by_depth.values():
        sides = [list(side) for side in zip(*pairs, strict=True)]
        queries, keys = (torch.cat([torch.arange(*run) for run in side]).to(device) for side in sides)
        calls.append(_Call(queries, keys, False, _runs(device, *sides)))
    return calls


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


def forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, _: None) -> tuple[Tensor, Tensor]:
    calls = derived(spans.bounds, "calls", lambda: _plan(spans))
    merges = not all(call.is_first for call in calls)
    out = torch.empty_like(q, dtype=torch.float32 if merges else q.dtype)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    for queries, keys, is_first, runs in calls:
        if runs:
            part, mass, *_ = private.flash_by_runs(
                q[queries], k[keys], v[keys], *runs, 0.0, is_first, False, scale=scale
            )
        else:
            inputs = _by_head(q[queries], k[keys], v[keys])
            part, mass = private.cpu_attention(inputs[0], inputs[1], inputs[2], 0.0, True, scale=scale)
            part = part[0].transpose(0, 1)
            mass = mass[0]
        if len(calls) == 1:
            return part.contiguous(), mass.T.contiguous()
        if is_first:
            out[queries] = part
            lse[queries] = mass.T
        else:
            share = torch.sigmoid(mass.T - lse[queries])[..., None]
            out[queries] = out[queries].lerp(part.float(), share)
            lse[queries] = lse[queries].logaddexp(mass.T)
    return out.to(q.dtype), lse


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans, scale: float, _: None
) -> tuple[Tensor, Tensor, Tensor]:
    calls = derived(spans.bounds, "calls", lambda: _plan(spans))
    totals = [torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v)] if len(calls) > 1 else []
    for queries, keys, is_first, runs in calls:
        inputs = (dout[queries], q[queries], k[keys], v[keys], out[queries])
        mass = lse[queries].T
        if runs:
            seed = q.new_zeros(2, dtype=torch.uint64)
            unused = q.new_empty(0)
            parts = private.flash_backward(*inputs, mass.contiguous(), *runs, 0.0, is_first, seed, unused, scale=scale)
        else:
            parts = private.cpu_attention_backward(*_by_head(*inputs), mass[None], 0.0, True, scale=scale)
            parts = [x[0].transpose(0, 1) for x in parts]
        for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=False):
            total[rows] += part
    dq, dk, dv = (x.to(q.dtype).contiguous() for x in totals or parts)
    return dq, dk, dv
