"""What surrounds a patched model: trainers, adapters, checkpoint wrappers and kinds of parallelism."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.utils.checkpoint import checkpoint

from centrifuge._runtime.swapping import swapped
from centrifuge._training.replay.modules import modules_of
from centrifuge._training.selection.step import History


def _loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. If its module was never imported, nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def callers(model: nn.Module) -> tuple[Any, Any]:
    """The `Trainer` and the PEFT model that are calling `model`, or None.

    Either may be built after `patch`, and neither tells the model. The call stack needs no patched global.
    """
    kinds = _loaded("transformers.trainer", "Trainer"), _loaded("peft.peft_model", "PeftModel")
    found: list[Any] = [None, None]
    frame = inspect.currentframe()
    while frame is not None and found[0] is None:
        name, home = frame.f_code.co_name, frame.f_globals.get("__name__")
        if name == "training_step" or (home == "peft.peft_model" and "forward" in name):
            caller = frame.f_locals.get("self")
            if isinstance(caller, kinds[0]) and any(module is model for module in modules_of(caller.model)):
                found[0] = caller
            elif isinstance(caller, kinds[1]):
                found[1] = caller
        frame = frame.f_back
    return found[0], found[1]


def virtual_tokens(model: nn.Module) -> int:
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def checkpoints_among(modules: list[nn.Module]) -> list[nn.Module]:
    kinds = {kind for kind in set(map(type, modules)) if issubclass(kind, CheckpointWrapper)}  # its check is slow
    return [m for m in modules if type(m) in kinds] if kinds else []


def without_checkpoints(wrappers: list[nn.Module]) -> AbstractContextManager[Any]:
    """Turns off these checkpoint wrappers of PyTorch's, from this call on."""
    stack = ExitStack()
    for wrapper in wrappers:
        stack.enter_context(swapped(vars(wrapper), "checkpoint_fn", _call))
    return stack


def offloading(layer: Any, history: History) -> AbstractContextManager[Any]:
    """What remains of a transformers layer's checkpoint function, now that the replay recomputes."""
    function = getattr(layer, "_gradient_checkpointing_func", checkpoint)
    bare = getattr(function, "func", function)
    offloads = "save_on_cpu" in getattr(getattr(bare, "__code__", None), "co_names", ())
    if "context_fn" in getattr(function, "keywords", ()) or not (offloads or bare is checkpoint):
        history.warn_once("Centrifuge recomputes whole layers itself, and does not call your checkpoint function.")
    return torch.autograd.graph.save_on_cpu(pin_memory=True) if offloads else nullcontext()


def check_parameters(model: nn.Module) -> None:
    first = next(model.parameters(), None)
    if hasattr(first, "ds_id"):
        raise NotImplementedError(
            "Centrifuge does not support DeepSpeed ZeRO-3, which gathers weights by a recorded order of "
            "module calls that the replay would break. Use FSDP2."
        )
    # Seen from inside FSDP1's wrapper, a parameter is the flat one or a view of it.
    flat = any(hasattr(p, "_fsdp_flattened") for p in (first, getattr(first, "_base", None)))
    wrapper = _loaded("torch.distributed.fsdp", "FullyShardedDataParallel")
    if flat or any(issubclass(kind, wrapper) for kind in set(map(type, modules_of(model)))):
        raise NotImplementedError(
            "Centrifuge does not support FSDP1, whose layers compute on views of one flat parameter. "
            "Use FSDP2: fully_shard, or fsdp_version 2."
        )


def check_accelerator() -> None:
    config = AcceleratorState._shared_state.get("parallelism_config")
    if config is not None and (config.cp_enabled or config.sp_enabled):
        raise NotImplementedError(
            "Centrifuge does not support context or sequence parallelism, as its attention needs a sequence's "
            "keys on one device. Set cp_size and sp_size to 1."
        )


def refuse_replica(model: nn.Module, _: object) -> None:
    if getattr(model, "_is_replica", False):
        raise NotImplementedError(
            "Centrifuge does not support nn.DataParallel, whose replicas share one set of wrappers. "
            "Launch with torchrun or accelerate, or show one GPU with CUDA_VISIBLE_DEVICES."
        )
