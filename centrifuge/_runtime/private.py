"""Every use of another library's private API. Only torch is imported: the others may be slow, or absent.

tests/runtime/test_private.py has a test for each name here, and fails if the package has such a use elsewhere.
"""

import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _every
from torch.utils import _python_dispatch, _pytree, checkpoint

from centrifuge._runtime.swapping import all_swapped, swapped

# PyTorch: dispatch and autograd.

pytree = _pytree
TorchDispatchMode = _python_dispatch.TorchDispatchMode
outside_dispatch_modes = _python_dispatch._disable_current_modes
any_autocast = torch._C._is_any_autocast_enabled
backward_pass = torch._C._current_graph_task_id  # tells the running one from earlier ones; -1 outside any
next_node_number = torch.autograd._get_sequence_nr
version_of, base_of, schema_of = attrgetter("_version"), attrgetter("_base"), attrgetter("_schema")
gradient_hooks = attrgetter("_backward_hooks")
without_subclasses, without_memory = torch._C.DisableTorchFunctionSubclass, Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction  # neither modes nor subclasses see a call
set_compiler = torch._C._dynamo.eval_frame.set_eval_frame  # of this thread's new frames; returns the one before
after_backward = torch.autograd.Variable._execution_engine.queue_callback
will_run = torch._C._will_engine_execute_node  # in the backward pass that is running
accumulates_into_leaves = torch.autograd._is_checkpoint_valid  # False under `autograd.grad` and `backward(inputs=)`


def node_number(node: Any) -> int:
    return node._sequence_nr()


def function_of(node: Any) -> Any:
    """The `autograd.Function` behind a node, or None."""
    return getattr(node, "_forward_cls", None)


def output_shape(node: Any, number: int) -> tuple[int, ...]:
    """Of the tensor whose gradient a node takes as that input."""
    return tuple(node._input_metadata[number].shape)


def embedded_indices(node: Any) -> Tensor | None:
    """Of an embedding's node. None if a checkpoint or an offloader holds them."""
    return None if node._raw_saved_indices.unpack_hook else node._saved_indices


def parameter_hooks(p: Tensor) -> list[dict[int, Any]]:
    """The tables of a parameter's hooks, before and after its gradient is accumulated."""
    return [table for table in (p._backward_hooks, p._post_accumulate_grad_hooks) if table]


def accumulator_hooks(p: Tensor) -> list[dict[int, Any]]:
    """The tables of the hooks on the node that accumulates its gradient. A new hook's handle leads to each."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(p).node
    tables = []
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            tables.append(handle.hooks_dict_ref())
    return [table for table in tables if table]


def is_traced() -> bool:
    modes = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return bool(modes or torch._C._is_tracing() or forward_ad._current_level >= 0)


def selective_checkpoint() -> Any:
    """The mode with which one is numbering the ops that run, or None. Its second run must have the same ones."""
    mode = _python_dispatch._get_current_dispatch_mode()
    return (
        mode if isinstance(mode, (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)) else None
    )


@contextmanager
def with_mode(mode: Any, is_on: bool) -> Iterator[None]:
    """Takes the innermost dispatch mode off the stack, or puts it back, without entering it anew."""
    on, off = functools.partial(_python_dispatch._push_mode, mode), _python_dispatch._pop_mode
    on() if is_on else off()
    try:
        yield
    finally:
        off() if is_on else on()


def saving_hooks() -> Any:
    """The innermost hooks that pack and unpack what autograd saves, or None. A checkpoint puts its own there."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saving_hook() -> Any:
    """The one of them that packs."""
    hooks = saving_hooks()
    return hooks and hooks[0]


def mark_static(x: Tensor) -> None:
    """Marks the tensor's address as fixed, so that a compiled step's CUDA graph may write to it."""
    torch._dynamo.mark_static_address(x)


def vary_length(x: Tensor) -> None:
    """Marks the tensor's first axis as dynamic, so that compiled code is not specialized on it."""
    torch._dynamo.maybe_mark_dynamic(x, 0)


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


class ParameterView(Tensor):
    """A tensor with no memory. It passes for an `nn.Parameter`, and transformers does not draw it anew."""

    _is_param = _is_hf_initialized = True
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, *_: Any) -> Self:
        return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)


# PyTorch: ops. SDPA itself returns no log-sum-exp.

assert_async, grouped_mm, sdpa_choice = torch._assert_async, torch._grouped_mm, torch._fused_sdp_choice
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu
cudnn_attention = torch._scaled_dot_product_cudnn_attention
flash_attention = torch._scaled_dot_product_flash_attention
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
flash_by_runs, flash_backward = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward
UNSAFE_VIEW, GROUPED_MM = torch.ops.aten._unsafe_view, torch.ops.aten._grouped_mm
ALL_REDUCE, ALL_GATHER = "_c10d_functional::all_reduce", "_c10d_functional::all_gather_into_tensor"


def op_name(func: object) -> str:
    return getattr(func, "_qualified_op_name", "")


def load_collectives() -> None:
    """Importing them gives the functional collectives their backward."""
    importlib.import_module("torch.distributed._functional_collectives")


def all_to_all(parts: Tensor, size: int, group_name: str) -> Tensor:
    """Of a tensor with one entry on its first axis for each rank. It is differentiable, and compiles."""
    return wait_for(torch.ops._c10d_functional.all_to_all_single(parts, [1] * size, [1] * size, group_name))


def all_gather(x: Tensor, size: int, group_name: str) -> Tensor:
    return wait_for(torch.ops._c10d_functional.all_gather_into_tensor(x, size, group_name))


def reduce_scatter(x: Tensor, size: int, group_name: str) -> Tensor:
    return wait_for(torch.ops._c10d_functional.reduce_scatter_tensor(x, "sum", size, group_name))


def wait_for(collective: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(collective)


# PyTorch: modules. A step reads these at every layer, where the public ways would take five times as long.

children_of = attrgetter("_modules")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def modules_of(root: nn.Module) -> list[nn.Module]:
    """The modules of `root.modules()`, breadth first."""
    found, seen = [root], {root}
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether the module has backward hooks, of its own or registered for all modules."""
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or _every._global_backward_hooks or _every._global_backward_pre_hooks)


def has_own_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def with_hooks(modules: list[nn.Module]) -> list[nn.Module]:
    """Those of the modules that have a hook of any kind, their own or one registered for all modules."""
    forward = _every._global_forward_hooks or _every._global_forward_pre_hooks
    if forward or _every._global_backward_hooks or _every._global_backward_pre_hooks:
        return modules
    return [
        m for m in modules if m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
    ]


def have_hooks(modules: list[nn.Module]) -> bool:
    return bool(with_hooks(modules))


_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def hooks_of(module: nn.Module) -> list[Any]:
    """The module's hooks of any kind, with those registered for all modules."""
    tables = (table for name in _HOOKS for table in (vars(module)[name], getattr(_every, f"_global{name}")))
    return [hook for table in tables if table for hook in table.values()]


def drop_hooks(module: nn.Module, which: Callable[[Any], bool]) -> Callable[[], None]:
    """Takes off the forward hooks that `which` picks. Returns what puts them back."""
    tables = {name: x for name, x in vars(module).items() if name.startswith("_forward_")}
    dropped = {key for name in _HOOKS[:2] for key, hook in tables[name].items() if which(hook)}
    for name, table in tables.items() if dropped else ():
        vars(module)[name] = type(table)((key, x) for key, x in table.items() if key not in dropped)
    return functools.partial(vars(module).update, tables)


def without_hooks(modules: list[nn.Module], which: Callable[[Any], bool]) -> ExitStack:
    """Takes off the hooks of any kind that `which` picks, global ones too, until the result is closed."""
    places = [(vars(module), name) for module in with_hooks(modules) for name in _HOOKS]
    places += [(vars(_every), f"_global{name}") for name in _HOOKS]
    changes = []
    for owner, name in places:
        others = OrderedDict((key, hook) for key, hook in owner[name].items() if not which(hook))
        if len(others) < len(owner[name]):
            changes.append((owner, name, others))
    return all_swapped(changes)


CALL = "_compiled_call_impl"  # what a module's call goes to, if it is set. Copies and pickles leave it out


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def move_hooks(old: nn.Module, new: nn.Module) -> None:
    vars(new).update({name: x for name, x in vars(old).items() if name.startswith(("_forward_", "_backward_"))})
    new._is_full_backward_hook = old._is_full_backward_hook


class Convertible(nn.Module):
    """A module that is shown what `to`, `half` and the like are about to do to each tensor."""

    _converting: Callable[[Callable[[Tensor], Tensor]], None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._converting(fn)
        return super()._apply(fn, recurse)


def loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. If its module was never imported, nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def checkpoint_wrapper() -> Any:
    return loaded("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "CheckpointWrapper")


def fsdp1() -> Any:
    return loaded("torch.distributed.fsdp", "FullyShardedDataParallel")


def flat_parameter(wrapper: Any) -> tuple[Tensor, Callable[[Tensor], dict[str, Tensor]]] | None:
    """An FSDP1 wrapper's parameter, if it has one, and what cuts that one's whole gradient into named ones."""
    if (handle := wrapper._handle) is None:
        return None
    return handle.flat_param, lambda x: dict(zip(handle.flat_param._fqns, handle._get_unflat_views(x), strict=True))


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


# A module's record of the other modules' weights that it reads. ZeRO-3 notes each once, and gathers it from then on.
ZERO_GATHERS = "_external_params"


def is_flattened(p: object) -> bool:
    """Seen from inside FSDP1's wrapper, a parameter is the flat one or a view of it."""
    return hasattr(p, "_fsdp_flattened") or hasattr(getattr(p, "_base", None), "_fsdp_flattened")


# transformers, accelerate, PEFT and TRL.

OWN_LOSS, INITIALIZED = "_loss_function", "_is_hf_initialized"  # attributes of a model, and of a module
DEVICE_HOOK_NAMES = "_hf_hook", "_old_forward", "forward"
ACTIVATE = "_activate_lora"  # the context in which PEFT's ParamWrapper calls its module
ENCODES_IMAGES_FIRST = "_supports_mm_encoder_outputs"  # if this method of a model says no, the prefill gets the images
TRL_PREPARE, TRL_SCORE = "_prepare_inputs", "_get_per_token_logps_and_entropies"
TRL_GENERATE = "_generate_and_score_completions"
TRL_PRECOMPUTE = "_precompute_ref_logps"  # of DPO and KTO


def attention_name(config: Any) -> Any:
    return config._attn_implementation


def name_attention(config: Any, name: str | None) -> None:
    """Sets the attention of this config alone.

    `set_attn_implementation` checks the whole model, which takes longer than a step.
    """
    config._attn_implementation_internal = name


def name_experts(config: Any, name: str) -> None:
    config._experts_implementation = name


def takes_our_attention(model: Any) -> bool:
    takes_kernels = model._supports_sdpa or model._supports_flash_attn or model._supports_attention_backend
    return bool(takes_kernels and model._can_set_attn_implementation())


@functools.cache
def output_collector() -> Any:
    """The context variable in which a model gathers its layers' side outputs, such as router logits."""
    return importlib.import_module("transformers.utils.output_capturing")._active_collector


CHECKPOINT = "_gradient_checkpointing_func"  # of a transformers layer


def kept_in_fp32(model: Any) -> list[str]:
    return [x for end in ("", "_strict") for x in getattr(model, f"_keep_in_fp32_modules{end}", None) or ()]


def expect_keys(model: Any, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}


def save_under_own_names(model: Any, own: bool = True) -> None:
    """Or else under those of its architecture's original checkpoints."""
    model._weight_conversions = [] if own else None


def server_building(build: Callable[..., Any]) -> AbstractContextManager[None]:
    """`Serve.run` builds its app and runs it in one go, with no hook in between."""
    return swapped(vars(sys.modules["transformers.cli.serving.server"]), "build_server", build)


def device_hook(module: nn.Module) -> Any:
    return getattr(module, "_hf_hook", None)


def adopt_device_hook(module: nn.Module, hook: Any) -> None:
    """Adds the hook as `add_hook_to_module` does, without its set-up, which would offload the module again."""
    from accelerate.hooks import ModelHook, add_hook_to_module

    add_hook_to_module(module, ModelHook())._hf_hook = hook


def after_projection(experts: Any, x: Tensor, chosen: Tensor | None) -> Tensor:
    """What transformers' experts do after their first projection; or, given each row's expert, after the last."""
    if chosen is None:
        return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)
    return experts._apply_post_expert_norm(x, chosen) if getattr(experts, "has_post_expert_norm", False) else x


def parallelism(accelerator_state: Any) -> Any:
    """The parallelism that an `Accelerator` was given, or None. Making a state before there is one would raise."""
    shared = accelerator_state._shared_state
    return shared["parallelism_config"] if shared else None


def generation(trainer: Any) -> tuple[list[Any] | None, int]:
    """A GRPO or RLOO trainer's latest micro-batches, and how many it has trained on in all."""
    return trainer._buffered_inputs, trainer._step


def generation_state(trainer: Any) -> dict[str, Any]:
    """The attributes that say where a GRPO or RLOO trainer is in its generation."""
    return {"_buffered_inputs": trainer._buffered_inputs, "_step": trainer._step}
