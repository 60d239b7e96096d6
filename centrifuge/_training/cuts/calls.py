"""One call of the backbone with a cache, under autograd.

Two things stand in the way. transformers drops the cache under checkpointing, so the checkpoints are ours here. And a
layer overwrites its recurrent state after autograd has saved it, so autograd gets a copy.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from centrifuge._runtime import private
from centrifuge._runtime.private import version_of
from centrifuge._training.layers import checkpoints
from centrifuge._training.layers.states import Snapshot, WorkingCache
from centrifuge._training.layers.survey import Structure
from centrifuge._training.layers.unit import Code, Unit, running
from centrifuge._training.packing.arguments import Arguments, flatten, mapped


class Saved(NamedTuple):
    tensor: Tensor
    version: int


def save(x: Tensor) -> Saved:
    """With `load`, this does what autograd does where it has no hooks."""
    return Saved(x.detach(), version_of(x))


def load(saved: Saved) -> Tensor:
    if version_of(saved.tensor) != saved.version:
        raise RuntimeError("a tensor that the backward needs has been changed in place")
    return saved.tensor


def _memory(x: Tensor) -> int | None:
    return x.untyped_storage().data_ptr() if type(x) is Tensor and x.layout == torch.strided else None


def saving_copies(states: list[Tensor]) -> AbstractContextManager[Any]:
    """Has autograd save a copy of these, or of any view of them. Under a checkpoint, overwriting one is silent."""
    places = {_memory(x) for x in states if x.is_floating_point() and x.numel()}
    if not places or not torch.is_grad_enabled():
        return nullcontext()
    pack, unpack = private.saving_hooks() or (save, load)
    return torch.autograd.graph.saved_tensors_hooks(lambda x: pack(x.clone() if _memory(x) in places else x), unpack)


def cache_among(arguments: Arguments) -> Cache | None:
    leaves: list[Any] = []
    flatten(arguments, leaves)
    return next((x for x in leaves if isinstance(x, Cache)), None)


def with_cache(arguments: Arguments, cache: Cache | None) -> Arguments:
    return mapped(arguments, lambda x: cache if isinstance(x, Cache) else x)


@contextmanager
def intercepted_by(interceptor: Any) -> Iterator[None]:
    token = running.set(interceptor)
    try:
        yield
    finally:
        running.reset(token)


class _CheckpointedLayer:
    """A layer's code. Its first run writes to the call's cache, and each later one to a snapshot's copy."""

    def __init__(
        self, unit: Unit, code: Code, wrappers: list[nn.Module], arguments: Arguments, cache: WorkingCache | None
    ) -> None:
        self._unit = unit
        self._code = code
        self._wrappers = wrappers
        self._working = cache
        self._snapshot: Snapshot | None = None if cache is None else cache.snapshot()
        # A checkpoint may offload its arguments, so the hidden states come from there.
        args, kwargs = with_cache(arguments, None if self._snapshot is None else self._snapshot.cache)
        self._others = args[1:], kwargs

    def _run(self, hidden: tuple[Any, ...], cache: Cache | None, clones: list[Tensor]) -> Any:
        args, kwargs = with_cache(self._others, cache)
        with checkpoints.turned_off(self._unit.modules, self._wrappers), saving_copies(clones):
            return self._code(*hidden, *args, **kwargs)

    def __call__(self, *hidden: Any) -> Any:
        working = self._working
        if self._snapshot is None:
            return self._run(hidden, None, [])
        if working is None:
            return self._run(hidden, *self._snapshot.for_second_run())
        self._working = None
        before = working.overwritten()
        result = self._run(hidden, working.cache, [])
        self._snapshot.overwritten = working.overwritten() - before
        return result


def _inside(unit: Unit, structure: Structure) -> list[nn.Module]:
    """PyTorch's checkpoint wrappers in the layer."""
    return [x for x in structure.checkpoints if x in unit.modules] if structure.checkpoints else []


def _with_a_cache(structure: Structure) -> list[nn.Module]:
    """The modules that would drop the cache if they had their checkpoint flag. A tower's layers keep theirs."""
    outside = [x for x in structure.outside if not isinstance(x, GradientCheckpointingLayer)]
    in_layers = [module for unit in structure.layers for module in unit.modules]
    return [*dict.fromkeys([structure.modules[0], structure.decoder, *outside, *in_layers])]


def checkpoint_functions(structure: Structure) -> dict[Unit, Code]:
    """For each layer that has a checkpoint on, in or around it, what starts one."""
    wrappers = {inner: wrapper for wrapper in structure.checkpoints for inner in checkpoints.unwrapped(wrapper)}
    found: dict[Unit, Code] = {}
    for unit in structure.layers:
        flagged = next(filter(checkpoints.has_flag, unit.modules), None)
        if flagged is not None and flagged.training:
            found[unit] = getattr(flagged, private.CHECKPOINT)
        elif unit.module in wrappers:
            found[unit] = wrappers[unit.module].checkpoint_fn  # type: ignore[assignment]
        elif _inside(unit, structure):
            found[unit] = functools.partial(checkpoint)
    return found


class Result(NamedTuple):
    output: Any  # the backbone's
    cache: Cache | None


class CachedCall:
    """Intercepts the layers during one call. Those in `checkpointed` run again in the backward."""

    def __init__(self, structure: Structure, checkpointed: dict[Unit, Code]) -> None:
        self.structure = structure
        self.working: WorkingCache | None = None
        self._checkpointed = checkpointed
        self._layers = frozenset(structure.layers)

    def run(self, backbone: Code, kwargs: dict[str, Any]) -> Result:
        """If `kwargs` has a cache, that is changed."""
        structure = self.structure
        self._adopt(cache_among(((), kwargs)))
        with ExitStack() as stack:
            stack.enter_context(checkpoints.turned_off(_with_a_cache(structure), structure.checkpoints))
            stack.enter_context(intercepted_by(self))
            if self.working is not None:  # for the code between the layers
                stack.enter_context(saving_copies(self.working.clones()))
            output = backbone(**kwargs)
        if self.working is None:
            return Result(output, None)
        self.working.check()
        return Result(output, self.working.cache)

    def _adopt(self, cache: Cache | None) -> None:
        if cache is not None and self.working is None:
            self.working = WorkingCache(cache)

    def takes(self, unit: Unit) -> bool:
        return unit in self._layers

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache = cache_among((args, kwargs))
        self._adopt(cache)  # the model makes its own for a first segment
        with intercepted_by(None):
            return self.run_layer(unit, (args, kwargs), None if cache is None else self.working)

    def run_layer(self, unit: Unit, arguments: Arguments, working: WorkingCache | None) -> Any:
        """Libraries' hooks, such as FSDP's, stay outside the checkpoint. Nothing is compiled."""
        code = unit.module.forward
        start = self._checkpointed.get(unit)
        if start is None:
            return unit.with_hooks(code)(*arguments[0], **arguments[1])

        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            layer = _CheckpointedLayer(unit, code, _inside(unit, self.structure), (args, kwargs), working)
            return start(layer, *args[:1], use_reentrant=False)

        return unit.with_hooks(checkpointed)(*arguments[0], **arguments[1])
