"""The kinds of parallelism around a model: which calls are collectives, and which kinds are refused."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from accelerate.utils import send_to_device
from torch import nn

from centrifuge._runtime import private
from centrifuge._runtime.private import loaded, modules_of, parameters_of
from centrifuge._runtime.sharding import has_other_ranks, is_sharded

_NO_SEQUENCE_PARALLELISM = (
    "Centrifuge cannot be combined with another library's context or sequence parallelism, which cuts a sequence "
    "before its shared prefix can be found. Set {} to 1. Centrifuge has its own: patch(model, sequence_parallel=group)."
)


def on_device_of(module: nn.Module, arguments: Any) -> Any:
    """The arguments on the module's device. Under a `device_map`, accelerate moves them only inside its `forward`."""
    device = getattr(private.device_hook(module), "execution_device", None)
    return arguments if device is None else send_to_device(arguments, device)


def is_under_deepspeed() -> bool:
    """DeepSpeed takes the gradients away from the parameters, so they cannot be watched there."""
    deepspeed = sys.modules.get("deepspeed")
    return deepspeed is not None and deepspeed.comm.is_initialized()


def has_ranks_under_deepspeed() -> bool:
    """ZeRO-1 and 2 keep the weights whole, but reduce the gradients inside a backward. So no rank may run one alone."""
    return is_under_deepspeed() and has_other_ranks() and dist.get_world_size() > 1


def _is_under_zero3(module: nn.Module) -> bool:
    return any(hasattr(p, "ds_id") for p in itertools.islice(module.parameters(), 1))


def gathers_at_each_call(modules: list[nn.Module]) -> bool:
    """Whether each call of one of them is a collective, of FSDP1's or of ZeRO-3's. The first holds the others."""
    return _is_under_zero3(modules[0]) or any(issubclass(kind, private.fsdp1()) for kind in set(map(type, modules)))


def _fsdp2_among(modules: list[nn.Module]) -> list[Any]:
    kind = loaded("torch.distributed.fsdp", "FSDPModule")
    return [module for module in modules if isinstance(module, kind)]


def is_sharded_model(model: nn.Module) -> bool:
    """Whether its passes have collectives, and so must be alike in number on all ranks."""
    modules = modules_of(model)
    if _fsdp2_among(modules) or gathers_at_each_call(modules):
        return True
    return is_flattened_model(model) or any(map(is_sharded, model.parameters()))


def is_flattened_model(model: nn.Module) -> bool:
    """Whether it lies inside FSDP1's wrapper."""
    return private.is_flattened(next(model.parameters(), None))


def _groups_of(modules: list[nn.Module]) -> list[dist.ProcessGroup]:
    """The groups of ranks that take part in a forward pass through these modules."""
    groups: list[Any] = [module.process_group for module in modules if isinstance(module, private.fsdp1())]
    meshes: dict[int, Any] = {}
    for module in modules:
        for p in parameters_of(module).values():
            if is_sharded(p):
                meshes.setdefault(id(p.device_mesh), p.device_mesh)
            elif hasattr(p, "ds_id"):
                groups.append(p.ds_process_group)
    for mesh in meshes.values():
        groups += mesh.get_all_groups()
    return list(dict.fromkeys(groups))


def has_ranks_in_common(modules: list[nn.Module]) -> bool:
    """Whether other ranks take part in a forward pass through these modules."""
    return has_other_ranks() and any(dist.get_world_size(group) > 1 for group in _groups_of(modules))


def largest_over_ranks(numbers: list[int], modules: list[nn.Module], device: torch.device) -> list[int]:
    """Each number's maximum over the ranks that run these modules together. All of those must call it."""
    groups = _groups_of(modules) if has_other_ranks() else []
    if not groups:
        return numbers
    values = torch.tensor(numbers, device=device)
    for group in groups:
        dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values.tolist()


def _is_fsdp_hook(hook: object) -> bool:
    return ".fsdp." in str(getattr(hook, "__module__", ""))


def start_gathering(modules: list[nn.Module]) -> None:
    """Starts FSDP2's all-gathers beside the compute stream. Outside its own hooks, it would put them on that stream."""
    for module in _fsdp2_among(modules):
        module.unshard(async_op=True)


@contextmanager
def whole_weights(modules: list[nn.Module], reshards: bool) -> Iterator[None]:
    """Gathers FSDP2's weights once, so that no call inside is a collective.

    Without `reshards` they stay whole, for the module's real call that is about to come.
    """
    start_gathering(modules)
    with ExitStack() as stack:
        for module in _fsdp2_among(modules):
            module.unshard()  # which waits for that
            if reshards:
                stack.callback(module.reshard)
            stack.callback(private.drop_hooks(module, _is_fsdp_hook))
        yield


def check_parameters(model: nn.Module, filters: bool) -> None:
    if not filters:
        return
    if _is_under_zero3(model):
        raise NotImplementedError(
            "Centrifuge cannot filter under DeepSpeed ZeRO-3, which releases a layer's weights before a filtered "
            "backward needs them. Leave drop at 0, or use ZeRO-2 or FSDP2."
        )
    if is_flattened_model(model) or gathers_at_each_call(modules_of(model)):
        raise NotImplementedError(
            "Centrifuge cannot filter under FSDP1, whose layers compute on views of one flat parameter. "
            "Leave drop at 0, or use FSDP2: fully_shard, or fsdp_version 2."
        )


def check_accelerator() -> None:
    config = private.parallelism(AcceleratorState)
    if config is not None and (config.cp_enabled or config.sp_enabled):
        raise NotImplementedError(_NO_SEQUENCE_PARALLELISM.format("cp_size and sp_size"))


def check_trainer(trainer: Any) -> None:
    """Frameworks have sequence parallelism of their own, which replaces the attention that ours would."""
    check_accelerator()
    for owner in (trainer.args, getattr(trainer, "template", None), getattr(trainer, "axolotl_cfg", None)):
        for name in ("sequence_parallel_size", "context_parallel_size"):
            if (getattr(owner, name, None) or 1) > 1:
                raise NotImplementedError(_NO_SEQUENCE_PARALLELISM.format(name))


def refuse_replica(model: nn.Module, _: object) -> None:
    """A forward pre-hook."""
    if private.is_replica(model):
        raise NotImplementedError(
            "Centrifuge does not support nn.DataParallel, whose replicas share one set of wrappers. "
            "Launch with torchrun or accelerate, or show one GPU with CUDA_VISIBLE_DEVICES."
        )
