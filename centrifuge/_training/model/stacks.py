"""What surrounds a patched model: trainers, adapters, checkpoint wrappers and kinds of parallelism."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import send_to_device
from torch import nn
from torch.utils.checkpoint import checkpoint

from centrifuge._runtime import private
from centrifuge._runtime.private import loaded, modules_of
from centrifuge._runtime.sharding import is_sharded
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.history import History


def callers(model: nn.Module) -> tuple[Any, Any]:
    """The `Trainer` and the PEFT model that are calling `model`, or None."""
    trainer, peft, adapter = loaded("transformers.trainer", "Trainer"), loaded("peft.peft_model", "PeftModel"), None
    for caller in private.callers():
        if isinstance(caller, trainer) and any(module is model for module in modules_of(caller.model)):
            return caller, adapter
        adapter = caller if isinstance(caller, peft) else adapter
    return None, adapter


def virtual_tokens(model: nn.Module) -> int:
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def on_device_of(module: nn.Module, arguments: Any) -> Any:
    """The arguments on the module's device. Under a `device_map`, accelerate moves them only inside its `forward`."""
    device = getattr(private.device_hook(module), "execution_device", None)
    return arguments if device is None else send_to_device(arguments, device)


def is_wrapper(module: nn.Module) -> bool:
    return private.is_compiled_wrapper(module) or isinstance(module, private.checkpoint_wrapper())


def unwrapped(module: nn.Module) -> list[nn.Module]:
    """What is inside all of its wrappers."""
    return [x for child in module.children() for x in unwrapped(child)] if is_wrapper(module) else [module]


def is_compiled(module: nn.Module) -> bool:
    own = vars(module).get(private.CALL)
    return private.is_compiled_wrapper(module) or getattr(own, "compiled", own) is not None


def gathers_inside(modules: list[nn.Module]) -> bool:
    """Whether each call of one of them is a collective, of FSDP1's or of ZeRO-3's."""
    if any(hasattr(p, "ds_id") for p in itertools.islice(modules[0].parameters(), 1)):
        return True
    return any(issubclass(kind, private.fsdp1()) for kind in set(map(type, modules)))


def shards(model: nn.Module) -> bool:
    """Whether its passes have collectives, and so must be alike in number on all ranks."""
    first, modules = next(model.parameters()), modules_of(model)
    is_fsdp = any(isinstance(x, loaded("torch.distributed.fsdp", "FSDPModule")) for x in modules)
    return is_fsdp or private.is_flattened(first) or gathers_inside(modules) or any(map(is_sharded, model.parameters()))


def unsharded(modules: list[nn.Module]) -> ExitStack:
    """Gathers FSDP2's weights as the call to come would have, so that a trial before it is no collective."""
    stack = ExitStack()
    for module in (x for x in modules if isinstance(x, loaded("torch.distributed.fsdp", "FSDPModule"))):
        module.unshard()
        stack.callback(private.drop_hooks(module, lambda hook: ".fsdp." in str(getattr(hook, "__module__", ""))))
    return stack


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def checkpoints_among(modules: list[nn.Module]) -> list[nn.Module]:
    wrapper = private.checkpoint_wrapper()
    kinds = {kind for kind in set(map(type, modules)) if issubclass(kind, wrapper)}  # its check is slow
    return [m for m in modules if type(m) in kinds] if kinds else []


def without_checkpoints(wrappers: list[nn.Module]) -> AbstractContextManager[Any]:
    """Turns off these checkpoint wrappers of PyTorch's, from this call on."""
    return all_swapped((vars(wrapper), "checkpoint_fn", call) for wrapper in wrappers)


def offloading(layer: Any, history: History) -> AbstractContextManager[Any]:
    """What remains of a transformers layer's checkpoint function, now that the replay recomputes."""
    function, offloads = private.checkpoint_function(layer, checkpoint)
    is_stock = offloads or getattr(function, "func", function) is checkpoint
    if "context_fn" in getattr(function, "keywords", ()) or not is_stock:
        history.warn_once("Centrifuge recomputes whole layers itself, and does not call your checkpoint function.")
    return torch.autograd.graph.save_on_cpu(pin_memory=True) if offloads else nullcontext()


def check_parameters(model: nn.Module, filters: bool) -> None:
    first = next(model.parameters(), None)
    if filters and hasattr(first, "ds_id"):
        raise NotImplementedError(
            "Centrifuge cannot filter under DeepSpeed ZeRO-3, which releases a layer's weights before the replay "
            "needs them. Leave drop at 0, or use ZeRO-2 or FSDP2."
        )
    if filters and (private.is_flattened(first) or gathers_inside(modules_of(model))):
        raise NotImplementedError(
            "Centrifuge cannot filter under FSDP1, whose layers compute on views of one flat parameter. "
            "Leave drop at 0, or use FSDP2: fully_shard, or fsdp_version 2."
        )


def check_accelerator() -> None:
    config = private.parallelism(AcceleratorState)
    if config is not None and (config.cp_enabled or config.sp_enabled):
        raise NotImplementedError(
            "Centrifuge does not support context or sequence parallelism, as its attention needs a sequence's "
            "keys on one device. Set cp_size and sp_size to 1."
        )


def check_trainer(trainer: Any) -> None:
    """Frameworks have sequence parallelism of their own, which replaces the attention that ours would."""
    check_accelerator()
    for owner in (trainer.args, getattr(trainer, "template", None), getattr(trainer, "axolotl_cfg", None)):
        for name in ("sequence_parallel_size", "context_parallel_size"):
            if (getattr(owner, name, None) or 1) > 1:
                raise NotImplementedError(
                    "Centrifuge does not support context or sequence parallelism, as its attention needs a "
                    f"sequence's keys on one device. Set {name} to 1."
                )


def refuse_replica(model: nn.Module, _: object) -> None:
    if private.is_replica(model):
        raise NotImplementedError(
            "Centrifuge does not support nn.DataParallel, whose replicas share one set of wrappers. "
            "Launch with torchrun or accelerate, or show one GPU with CUDA_VISIBLE_DEVICES."
        )
