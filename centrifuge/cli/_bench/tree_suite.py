"""Attention over many short branches of one prompt, forward and backward, by each kind of kernel."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from centrifuge._training.ops import spans_merged
from centrifuge._training.ops.passes import Attention
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.shared import as_tree
from centrifuge.cli._shared.cases import SMOLLM2, STOCK, Candidate, Case, Skip
from centrifuge.cli._shared.machine import now
from centrifuge.ops import shared_attention

TREE, OWN, MERGED, FLEX = "shared_attention", "our kernels", "flash kernels, merged", "FlexAttention"
BRANCH = 16


def _timed(work: Callable[[], object], device: torch.device) -> dict[str, float]:
    start = now(device)
    work()
    return {"step": now(device) - start}


def _by_autograd(attend: Callable[..., Tensor], inputs: list[Tensor]) -> Callable[[], object]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, inputs[0])


def _flex(spans: Spans, inputs: list[Tensor]) -> Callable[[], object]:
    rows, ends = len(spans.ends), F.pad(spans.ends, (0, 128))
    mask = create_block_mask(lambda _, __, i, j: (j <= i) & (i < ends[j]), None, None, rows, rows, ends.device)
    attend = functools.partial(torch.compile(flex_attention), block_mask=mask, enable_gqa=True)
    return _by_autograd(attend, [x.transpose(0, 1)[None] for x in inputs])


def tree(case: Case, skip: Skip) -> Iterator[Candidate]:
    device, heads = case.device, (SMOLLM2["num_attention_heads"], *[SMOLLM2["num_key_value_heads"]] * 2)
    rows, dim = case.tokens + case.batch * BRANCH, SMOLLM2["hidden_size"] // heads[0]
    every = torch.arange(rows, device=device)
    index = torch.cat((every[: case.tokens].expand(case.batch, -1), every[case.tokens :].view(-1, BRANCH)), 1)
    inputs = [torch.randn(rows, count, dim, device=device, dtype=case.dtype) for count in heads]
    spans = as_tree(index, rows, None, None)[2]

    def by(kernels: object) -> Callable[[], object]:
        forward, backward, options = kernels.forward, kernels.backward, (spans, dim**-0.5, None)  # type: ignore[attr-defined]
        return lambda: backward(inputs[0], *inputs, *forward(*inputs, *options), *options)

    sdpa = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    works = {STOCK: _by_autograd(sdpa, [x[index].transpose(1, 2) for x in inputs])}
    if device.type == "cpu" or case.dtype.itemsize == 2:
        works[MERGED] = by(spans_merged)
    if device.type == "cuda":
        works[FLEX] = _flex(spans, inputs)
    else:
        skip(f"{FLEX}: not measured, as it has no backward on a CPU")
    peers = tuple(Candidate(name, functools.partial(_timed, each, device)) for name, each in works.items())
    yield from peers
    pairs = int((spans.ends - every).sum())  # each has two products in the forward, and five in the backward
    work = {"operations": 2.0 * 7 * pairs * heads[0] * dim}
    own = by(Attention(spans, dim**-0.5, None, "auto").own_kernels(inputs[0], inputs[1]))
    yield Candidate(OWN, functools.partial(_timed, own, device), 0.0, peers, work)
    whole = _by_autograd(functools.partial(shared_attention, index=index), inputs)
    yield Candidate(TREE, functools.partial(_timed, whole, device), 0.0, peers[:1], work)
