"""Which of a model's layers are quantized, and how one module takes another's place."""

import copy
import fnmatch
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from centrifuge._bof4 import products, storage, stored
from centrifuge._bof4.hf import offloading
from centrifuge._bof4.hf.experts import BOF4Experts, as_stack, stacks_of
from centrifuge._bof4.linear import BOF4Linear
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.quantizer import quantize, quantize_stack
from centrifuge._bof4.reference import Packed
from centrifuge._hf.wrapper import Wrapper
from centrifuge._runtime import private
from centrifuge._runtime.private import parameters_of

_LARGE = 64  # a matrix with a shorter side, such as a router's, is not worth a warning
_LINEAR_OPS = {"t", "permute", "transpose", "view", "_unsafe_view", "mm", "addmm", "add", "add_"}

QUANTIZED = BOF4Linear, BOF4Experts

# Is shown each matrix's or stack's name, its dense weight and the result, while that weight is still in memory.
observer: ContextVar[Callable[[str, Tensor, Packed], None] | None] = ContextVar("centrifuge_bof4", default=None)


class _Ops(private.TorchDispatchMode):
    names: frozenset[str] = frozenset()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names |= {func.overloadpacket.__name__}
        return func(*args, **kwargs or {})


def _multiplies_and_adds(module: nn.Module) -> bool:
    """Whether a subclass's own forward is a plain linear: it is traced on small weights, and then run on them."""
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if not isinstance(module, nn.Linear) or not {"weight"} <= own <= {"weight", "bias"}:
        return False
    probe, x = copy.copy(module), torch.arange(-12.0, 12.0, device="cpu", dtype=torch.float32).view(2, 3, 4)
    small: dict[str, Any] = {"weight": x[1].cos(), "bias": x[0, :, 0].sin() if "bias" in own else None}
    vars(probe).update(small)
    try:
        with torch.autocast("cpu", enabled=False), _Ops() as ops:
            y = type(module).forward(probe, x)
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return False
    want = nn.functional.linear(x, **small)
    return (
        ops.names <= _LINEAR_OPS
        and isinstance(y, Tensor)
        and y.shape == want.shape
        and torch.allclose(y, want, atol=1e-5)
    )


def is_plain(module: nn.Module) -> bool:
    """A dense layer that computes x W^T + b and no more. MultiheadAttention never calls its projection."""
    kind = type(module)
    stock = "weight" in parameters_of(module) and (
        kind.forward in (nn.Linear.forward, Conv1D.forward) or _multiplies_and_adds(module)
    )
    return stock and not _is_wrapped(module) and kind is not nn.modules.linear.NonDynamicallyQuantizableLinear


def _is_wrapped(module: nn.Module) -> bool:
    own = vars(module).get("forward")
    return (own.previous if isinstance(own, Wrapper) else own) is not None and private.device_hook(module) is None


def is_fused(module: nn.Module) -> bool:
    """Dense experts."""
    weights = [parameters_of(module).get(name) for name in stacks_of(module)]
    are_stacks = all(x is not None and x.dim() == 3 and x.is_floating_point() for x in weights)
    return bool(weights) and are_stacks and not _is_wrapped(module)


def weights_of(module: nn.Module) -> tuple[str, ...]:
    return stacks_of(module) or ("weight",)


def matrix(module: nn.Module, weight: Tensor | None = None) -> Tensor:
    """[out, in], or for experts [experts, out, in]."""
    weight = module.get_parameter("weight") if weight is None else weight
    return as_stack(module, weight) if stacks_of(module) else weight.T if isinstance(module, Conv1D) else weight


def shape_of(module: Any, own: str) -> torch.Size:
    """The shape that `matrix` gives, for a dense module or a quantized one."""
    if isinstance(module, BOF4Linear):
        return torch.Size((module.out_features, module.in_features))
    return module._shapes[own] if isinstance(module, BOF4Experts) else matrix(module, module.get_parameter(own)).shape


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def always_kept(model: nn.Module) -> set[nn.Module]:
    """Embeddings, heads, layers with a tied weight, and those that the model wants in fp32."""
    modules = dict(model.named_modules())
    owners = Counter(id(p) for m in modules.values() for p in m.parameters(recurse=False))
    kept = {
        m for m in modules.values() if isinstance(m, nn.Embedding) or owners[id(parameters_of(m).get("weight"))] > 1
    }
    for outer in modules.values():
        if hasattr(type(outer), "get_output_embeddings") and hasattr(outer, "base_model_prefix"):
            kept |= _kept_by_transformers(outer)
    return kept | own_heads(model)


def own_heads(model: nn.Module) -> set[nn.Module]:
    """The heads of a model that has an embedding and is not transformers': outside its stack of layers, the last linear
    and those with a row for each token.
    """
    modules: dict[str, Any] = dict(model.named_modules())
    tokens = {m.num_embeddings for m in modules.values() if isinstance(m, nn.Embedding)}
    if not tokens or any(hasattr(m, "base_model_prefix") for m in modules.values()):
        return set()
    parents = {name: name.rpartition(".")[0] for name, m in modules.items() if isinstance(m, nn.Linear)}
    outside = [
        modules[name]
        for name, parent in parents.items()
        if not (isinstance(modules[parent], nn.ModuleList) or any(map(str.isdecimal, parent.split("."))))
    ]
    return {m for m in outside if is_plain(m) and (m is outside[-1] or m.out_features == max(tokens))}


def read_quantized_head(head: nn.Linear, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`. In a state_dict that was stored with format 1 or 2, such a head may have 4 bits."""
    if f"{prefix}codes" in state:
        packed = storage.read(state, prefix, head.out_features, head.in_features)
        for name in packed.named():
            del state[prefix + name]
        state[f"{prefix}weight"] = products.dequantize(packed.tensors(), head.in_features, head.weight.dtype, "auto")


def _kept_by_transformers(model: Any) -> set[nn.Module]:
    tied = getattr(model, "all_tied_weights_keys", {})  # while loading, the weights are not tied yet
    names = {name.rpartition(".")[0] for name in (*tied, *tied.values()) if name.endswith(".weight")}
    wide = private.kept_in_fp32(model)
    kept = {m for name, m in model.named_modules() if name in names or any(_matches(name, x) for x in wide)}
    kept |= {child for child in model.children() if is_plain(child) and model.base_model is not model}
    head = model.get_output_embeddings()
    return kept if head is None else kept | set(head.modules())


def _encoders(model: nn.Module) -> set[nn.Module]:
    """The encoders of images and sound, with their projections: all that lies in a language model and outside its
    decoder.
    """
    outer: Any = next((m for m in model.modules() if hasattr(m, "base_model_prefix")), None)
    configs = getattr(getattr(outer, "config", None), "sub_configs", ())
    theirs = [getattr(outer.config, name, None) for name in configs if re.search("vis|audio|speech", name)]
    if not theirs or not (outer.can_generate() or hasattr(outer.base_model, "language_model")):
        return set()
    towers = [m for m in outer.modules() if any(x is not None and vars(m).get("config") is x for x in theirs)]
    found, decoder = {m for tower in towers for m in tower.modules()}, set(outer.get_decoder().modules())
    return found | (set(outer.modules()) - decoder if towers and len(decoder) > 1 else set())


def _routers(model: nn.Module) -> set[nn.Module]:
    """Beside fused experts, with a row for each. They are small, and an error in one changes the experts chosen."""
    found = set()
    for parent in model.modules():
        counts = [len(child.get_parameter("down_proj")) for child in parent.children() if is_fused(child)]
        for name, module in parent.named_modules() if counts else ():
            weight = parameters_of(module).get("weight")
            if weight is not None and weight.dim() == 2 and len(weight) in counts and "expert" not in name:
                found.add(module)
    return found


def choose(model: nn.Module, skip: Sequence[str] = (), vision: bool = False) -> dict[str, nn.Module]:
    """The layers to quantize, by name. Warns of large weights that it has to leave."""
    modules = dict(model.named_modules())
    kept = always_kept(model)
    kept |= _routers(model) | (set() if vision else _encoders(model))
    if any(hasattr(m, "adapter_layer_names") for m in modules.values()):
        raise NotImplementedError("This model has PEFT adapters. Quantize the base model first, and then add them.")
    if unused := [x for x in skip if not any(_matches(name, x) for name in modules)]:
        raise ValueError(f"skip names {unused}, which match no module; take names from model.named_modules()")
    wanted = {name: m for name, m in modules.items() if m not in kept and not any(_matches(name, x) for x in skip)}
    chosen = {name: m for name, m in wanted.items() if is_plain(m) or is_fused(m)}
    missed = [
        f"{name}.{own}".lstrip(".")
        for name, m in wanted.items()
        for own, p in m.named_parameters(recurse=False)
        if name not in chosen and p.is_floating_point() and p.dim() >= 2
        if p.dim() > 2 or min(p.shape) >= _LARGE or isinstance(m, nn.Linear)
    ]
    if not chosen:
        raise ValueError(
            f"{type(model).__name__} has no nn.Linear or Conv1D to quantize. Others: {summary(missed) or 'none'}"
        )
    if missed:
        warnings.warn(
            f"BOF4 skipped {summary(missed)}: it quantizes layers that compute a plain linear, and experts that "
            "follow transformers' interface for them. Name their modules in `skip` to accept that.",
            stacklevel=3,
        )
    return chosen


def unlisted_experts(model: nn.Module, skip: Iterable[str]) -> list[str]:
    """Dense experts that `skip` does not name, in a model that has no others, as one from version 1."""
    if any(isinstance(m, BOF4Experts) for m in model.modules()):
        return []
    dense = (name for name, m in model.named_modules() if is_fused(m) and not any(_matches(name, x) for x in skip))
    return sorted({name.rpartition(".")[2] for name in dense})


def summary(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))


def placeholder(module: nn.Module, recipe: Recipe, backend: str = "auto") -> Any:
    """A quantized layer with the module's biases, and with no weights yet."""
    if stacks_of(module):
        return BOF4Experts(module, recipe, backend)
    weight = matrix(module)
    layer = BOF4Linear(weight.shape[1], len(weight), False, "meta", weight.dtype, config=recipe, backend=backend)
    parameters_of(layer)["bias"], layer._from_conv1d = parameters_of(module)["bias"], isinstance(module, Conv1D)
    vars(layer)[private.INITIALIZED] = True
    return layer


def prefix_of(own: str) -> str:
    """The prefix of the tensors that stand for a module's weight of this name."""
    return "" if own == "weight" else f"{own}_"


def pack(name: str, weight: Tensor, recipe: Recipe, backend: str = "auto", moments: Any = None) -> Packed:
    """`weight` is a matrix with its `moments`, or a stack with a function from an expert to its own."""
    if weight.dim() == 2:
        packed = quantize(weight, recipe, backend, name, moments)
    else:
        packed = quantize_stack(weight, recipe, backend, name, moments or (lambda _: None))
    if watch := observer.get():
        watch(name.removesuffix(".weight"), weight, packed)
    return packed


def quantized(module: nn.Module, name: str, recipe: Recipe, backend: str = "auto", moments: Any = None) -> Any:
    """`moments` has an entry for each of the module's weights that the calibration reached."""
    layer = placeholder(module, recipe, backend)
    for own in weights_of(module):
        weight = module.get_parameter(own)
        packed = pack(f"{name}.{own}", matrix(module, weight), recipe, backend, (moments or {}).get(own))
        stored.hold(layer, prefix_of(own), packed, weight.requires_grad)
        if isinstance(layer, BOF4Experts):
            layer.add_header(own)
    return layer


def _dense(layer: Any, dtype: torch.dtype) -> nn.Module:
    if isinstance(layer, BOF4Experts):
        return layer.dense(dtype)
    with torch.device("meta"):
        sizes = layer.in_features, layer.out_features
        module = Conv1D(*sizes[::-1]) if layer._from_conv1d else nn.Linear(*sizes)
    weight = products.dequantize(products.operands(layer._packed), layer.in_features, dtype, layer.backend)
    trains = isinstance(layer.codes, stored.Trainable)
    module.weight = nn.Parameter(weight.T.contiguous() if layer._from_conv1d else weight, trains)
    module.bias = layer.bias
    return module


def dense(layer: Any, dtype: torch.dtype | None = None) -> nn.Module:
    """An offloaded layer stays so, with its new weights in the store."""
    dtype = dtype or layer._dtype
    if (where := offloading.store_of(layer)) is None:
        return _dense(layer, dtype)
    with align_module_device(layer):
        module = _dense(layer, dtype)
    parameters_of(module).update(
        {k: p for k, p in parameters_of(layer).items() if p is not None and p.is_floating_point()}
    )
    for own in weights_of(module):
        offloading.put(module, where, own, module.get_parameter(own), f"{prefix_of(own)}codes")
    return module


def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> list[nn.Module]:
    """Puts dense layers in the place of all 4-bit ones, or of none. Returns them."""
    replacements: dict[nn.Module, nn.Module] = {m: dense(m, dtype) for m in model.modules() if isinstance(m, QUANTIZED)}
    swap(model, replacements)
    return list(replacements.values())


def uncounted(model: nn.Module) -> int:
    """How many more weights the dense model has than there are entries in this one's parameters."""
    layers = [m for m in model.modules() if isinstance(m, QUANTIZED)]
    shapes = [shape_of(m, own) for m in layers for own in weights_of(m)]
    held = (p for m in layers for p in m.parameters(recurse=False) if not p.is_floating_point())
    return sum(map(math.prod, shapes)) - sum(p.numel() for p in held)


def swap(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Wherever each one stands. The new module takes over the old one's mode and hooks."""
    for old, new in replacements.items():
        private.move_hooks(old, new)
        new.training = old.training
        if (hook := private.device_hook(old)) is not None:
            from accelerate.hooks import add_hook_to_module

            if offloading.store_of(old):  # whose tensors are in the store already
                private.adopt_device_hook(new, hook)
            else:
                add_hook_to_module(new, hook)
    for parent in list(model.modules()):
        for name, child in list(private.children_of(parent).items()):
            if child in replacements:
                parent.register_module(name, replacements[child])
                if name == "base_layer" and hasattr(parent, "fan_in_fan_out"):  # PEFT's mark of a Conv1D
                    vars(parent)["fan_in_fan_out"] = isinstance(replacements[child], Conv1D)
