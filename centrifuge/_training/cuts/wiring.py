"""Checks by autograd, and not by comparing numbers, where a layer's gradient can flow.

In 16 bits, a state that is detached gives no larger error than rounding does. So a gradient of NaN is sent through
the layer. That passes a gate or a decay that is zero for now, and no `detach`, nor a kernel that drops a gradient.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from centrifuge._runtime.private import version_of
from centrifuge._training.cuts import calls
from centrifuge._training.layers import states
from centrifuge._training.layers.states import Path, Snapshot, name_of
from centrifuge._training.layers.unit import Code
from centrifuge._training.packing.arguments import Arguments, first_tensor, mapped, rows_first, tensors_in


def _gradients(output: Tensor, seed: Tensor, leaves: list[Tensor]) -> tuple[Tensor | None, ...]:
    if not (output.requires_grad and leaves):
        return (None,) * len(leaves)
    with torch.autograd.set_detect_anomaly(False):
        return torch.autograd.grad(output, leaves, seed, retain_graph=True, allow_unused=True)


def _reaches(output: Tensor, leaves: list[Tensor]) -> list[bool]:
    found = _gradients(output, torch.full_like(output, torch.nan), leaves)
    return [x is not None and bool((x != 0).any()) for x in found]


def _with_leaf(arguments: Arguments) -> tuple[Tensor, Arguments]:
    hidden = first_tensor(arguments)
    leaf = hidden.detach().requires_grad_()
    return leaf, mapped(arguments, lambda x: leaf.clone() if x is hidden else x)


class Flow(NamedTuple):
    """Where gradient flows in one layer's call, among the states that the layer writes to its cache."""

    output: Tensor  # of that call
    without_source: set[Path]  # new states from which none flows to the layer's input
    with_gradient: set[Path]  # old states to which some flows from the layer's output
    cut_off: set[Path]  # old states that have a part in the output or in their new value, and get no gradient from it


def must_learn(path: Path) -> bool:
    """Any other state may be unused, or only choose keys, as an index does. The stock model gives that no gradient."""
    return "recurrent" in name_of(path) or "conv" in name_of(path)


def _has_part(code: Code, arguments: Arguments, snapshot: Snapshot, path: Path) -> tuple[bool, bool]:
    """Whether an old state's value reaches the layer's output, and whether it reaches the new state."""
    cache = states.copied(snapshot.cache, lambda own, x: torch.full_like(x, torch.nan) if own == path else x.clone())
    args, kwargs = _with_leaf(calls.with_cache(arguments, cache))[1]
    with torch.no_grad():
        output = tensors_in(code(*args, **kwargs))[0]
    return bool(output.isnan().any()), bool(states.tensors(cache)[path].isnan().any())


@torch.enable_grad()
def flow_through(code: Code, arguments: Arguments, snapshot: Snapshot) -> Flow:
    before = states.tensors(snapshot.cache)
    old = {path: x.detach().requires_grad_() for path, x in before.items() if x.is_floating_point() and not x.is_meta}
    given = {path: x.clone() for path, x in (before | old).items()}
    cache = states.with_tensors(snapshot.cache, given)
    hidden, (args, kwargs) = _with_leaf(calls.with_cache(arguments, cache))
    with torch.autograd.graph.saved_tensors_hooks(calls.save, calls.load), calls.saving_copies([*given.values()]):
        output = tensors_in(code(*args, **kwargs))[0]

    written = {path: x for path, x in states.tensors(cache).items() if x is not given.get(path) or version_of(x)}
    new = {path: x for path, x in written.items() if x.is_floating_point() and x.numel()}
    read = [path for path in new if path in old and old[path].numel()]
    flow = Flow(output.detach(), set(), set(), set())
    flow.with_gradient.update(itertools.compress(read, _reaches(output, [old[path] for path in read])))
    for path, x in new.items():
        has_source, *to_old = _reaches(x, [hidden, old[path]] if path in read else [hidden])
        if not has_source:
            flow.without_source.add(path)
        learns = path in flow.with_gradient
        if path not in read or (learns and to_old[0]):
            continue
        in_output, in_new_state = _has_part(code, arguments, snapshot, path)
        if (in_new_state and not to_old[0]) if learns else (in_output or must_learn(path)):
            flow.cut_off.add(path)
    return flow


@torch.enable_grad()
def reads_rows(code: Code, arguments: Arguments, rows: Tensor, batch_axis: int) -> bool:
    """Whether any other row's output depends on these `rows` [batch, seq] of the layer's input, however weakly."""
    hidden, (args, kwargs) = _with_leaf(arguments)
    output = rows_first(tensors_in(code(*args, **kwargs))[0], batch_axis)
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output)
    seed[rows] = 0
    (gradient,) = _gradients(output, seed, [hidden])
    return gradient is not None and bool((rows_first(gradient, batch_axis)[rows] != 0).any())
