"""Reads a step's gradient into a few thousand numbers for each kind of parameter, so that no copy of it is kept.

A sketch is a random linear map that keeps norms in expectation. So the distance of two sketches estimates that of the
gradients, and the sketches of several ranks add up.
"""

import functools
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.sharding import has_other_ranks, is_sharded, local
from centrifuge._training.layers import parallelism
from centrifuge._training.prefixes import gradients

Sketch = dict[str, Tensor]  # for each kind of parameter
_PROJECTIONS = 16
_WIDTH = 4096
_WRAPPERS = re.compile(r"_(fsdp_wrapped_module|checkpoint_wrapped_module|orig_mod)\.")


def kind_of(name: str) -> str:
    """A parameter's name, for all layers and experts at once."""
    return re.sub(r"\b\d+\b", "*", _WRAPPERS.sub("", name))


def _sketched(name: str, gradient: Tensor) -> Tensor:
    x = local(gradient).to_dense().float()
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))

    def signs(*shape: int) -> Tensor:
        return (torch.randint(2, shape, generator=generator, device="cpu") * 2 - 1).to(x)

    if x.dim() > 1 and len(x := x.flatten(0, -2)) > _PROJECTIONS:
        with without_autocast(x.device):
            x = signs(_PROJECTIONS, len(x)) @ x / _PROJECTIONS**0.5
    x = x.flatten() * signs(x.numel())
    return F.pad(x, (0, -len(x) % _WIDTH)).view(-1, _WIDTH).sum(0)


def _add(sketch: Sketch, name: str, gradient: Tensor) -> None:
    part = _sketched(name, gradient)
    kind = kind_of(name)
    sketch[kind] = sketch[kind] + part.to(sketch[kind].device) if kind in sketch else part


def summed_over_ranks(sketch: Sketch) -> Sketch:
    """On the host. All ranks must call it."""
    everyones: list[Any] = [{kind: x.cpu() for kind, x in sketch.items()}]
    if has_other_ranks():
        own = everyones[0]
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, own)
    total: Sketch = {}
    for each in everyones:
        for kind, x in each.items():
            total[kind] = total.get(kind, 0) + x
    return total


class _Passing:
    """Sketches each backward's gradient in a hook, which passes zeros on.

    So whatever reduces or accumulates gradients sees a few more micro-batches that add nothing.
    """

    def __init__(self, model: nn.Module, sketch: Sketch, stack: ExitStack) -> None:
        self._sketch = sketch
        self._stack = stack
        self._hooked: dict[int, Tensor] = {}
        self._hook_parameters(model, "")
        for name, module in model.named_modules():  # FSDP computes with other parameters than it holds at rest
            if isinstance(module, private.loaded("torch.distributed.fsdp", "FSDPModule")):
                hook = functools.partial(lambda name, x, _: self._hook_parameters(x, name), name)
                stack.enter_context(module.register_forward_pre_hook(hook))
            elif isinstance(module, private.fsdp1()) and (flat := private.flat_parameter(module)):
                self._hook(flat[0], functools.partial(self._take_flat, name, flat[1]))

    def _hook(self, p: Tensor, hook: Any) -> None:
        if p.requires_grad and id(p) not in self._hooked:
            self._hooked[id(p)] = p
            self._stack.enter_context(p.register_hook(hook))

    def _hook_parameters(self, module: nn.Module, prefix: str) -> None:
        for name, p in module.named_parameters(prefix):
            if not private.is_flattened(p):
                self._hook(p, functools.partial(self._take, name))

    def _take(self, name: str, gradient: Tensor) -> Tensor:
        _add(self._sketch, name, gradient)
        return torch.zeros_like(gradient)

    def _take_flat(self, prefix: str, cut: Any, gradient: Tensor) -> Tensor:
        for name, part in cut(gradient).items():
            _add(self._sketch, f"{prefix}.{name}".removeprefix("."), part)
        return torch.zeros_like(gradient)


def _forget_gradient(p: Tensor) -> None:
    p.grad = None


def _without_own_hooks(parameters: list[nn.Parameter], stack: ExitStack) -> bool:
    """Takes a user's hooks off the parameters, as an optimizer may live in them. Returns whether there were any."""
    found = False
    for table in gradients.hook_tables(parameters):
        own = {key: hook for key, hook in table.items() if not gradients.only_reduces(hook)}
        stack.callback(table.update, own)
        for key in own:
            table[key] = lambda *_: None
            found = True
    return found


@contextmanager
def sketching(model: nn.Module) -> Iterator[Sketch]:
    """Gives the sketch of the gradient that the block computes, once it ends. The parameters keep their own.

    It is read from `.grad`, where code between the micro-batches may have changed it. That cannot be done if the model
    is sharded, or if hooks consume each gradient to save its memory. Then each backward's is read as it passes.
    """
    sketch: Sketch = {}
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    is_hidden = parallelism.is_under_deepspeed() or parallelism.is_sharded_model(model)
    with ExitStack() as stack:
        for p in parameters.values():
            if not parallelism.is_under_deepspeed():
                stack.callback(setattr, p, "grad", p.grad)
                p.grad = None
        has_hooks = _without_own_hooks(list(parameters.values()), stack)
        if is_hidden or has_hooks:
            _Passing(model, sketch, stack)
        for p in parameters.values():
            if has_hooks and not (is_hidden or has_other_ranks() or is_sharded(p)):
                stack.enter_context(p.register_post_accumulate_grad_hook(_forget_gradient))
        yield sketch
        for name, p in parameters.items():
            if p.grad is not None and not (is_hidden or has_hooks):
                _add(sketch, name, p.grad)
