"""Which of a model's layers are quantized, and how one module takes another's place."""

import copy
import fnmatch
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from centrifuge._bof4.linear import BOF4Linear
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.quantizer import quantize
from centrifuge._hf.wrapper import Wrapper
from centrifuge._runtime import private
from centrifuge._runtime.private import parameters_of

_LARGE = 64  # a matrix with a shorter side, such as a router's, is not worth a warning
_LINEAR_OPS = {"t", "permute", "transpose", "view", "_unsafe_view", "mm", "addmm", "add", "add_"}

# Is shown each layer's name, its dense weight and the result, while that weight is still in memory.
observer: ContextVar[Callable[[str, Tensor, BOF4Linear], None] | None] = ContextVar("centrifuge_bof4", default=None)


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
    own = vars(module).get("forward")
    wrapped = (own.previous if isinstance(own, Wrapper) else own) is not None and private.device_hook(module) is None
    return stock and not wrapped and kind is not nn.modules.linear.NonDynamicallyQuantizableLinear


def matrix(module: nn.Module, weight: Tensor | None = None) -> Tensor:
    """[out, in]."""
    weight = module.get_parameter("weight") if weight is None else weight
    return weight.T if isinstance(module, Conv1D) else weight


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
    return kept


def _kept_by_transformers(model: Any) -> set[nn.Module]:
    tied = getattr(model, "all_tied_weights_keys", {})  # while loading, the weights are not tied yet
    names = {name.rpartition(".")[0] for name in (*tied, *tied.values()) if name.endswith(".weight")}
    wide = private.kept_in_fp32(model)
    kept = {m for name, m in model.named_modules() if name in names or any(_matches(name, x) for x in wide)}
    kept |= {child for child in model.children() if is_plain(child) and model.base_model is not model}
    head = model.get_output_embeddings()
    return kept if head is None else kept | set(head.modules())


def choose(model: nn.Module, skip: Sequence[str]) -> dict[str, nn.Module]:
    """The layers to quantize, by name. Warns of large weights that it has to leave."""
    modules, kept = dict(model.named_modules()), always_kept(model)
    if any(hasattr(m, "adapter_layer_names") for m in modules.values()):
        raise NotImplementedError("This model has PEFT adapters. Quantize the base model first, and then add them.")
    if unused := [x for x in skip if not any(_matches(name, x) for name in modules)]:
        raise ValueError(f"skip names {unused}, which match no module; take names from model.named_modules()")
    wanted = {name: m for name, m in modules.items() if m not in kept and not any(_matches(name, x) for x in skip)}
    chosen = {name: m for name, m in wanted.items() if is_plain(m)}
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
            f"BOF4 skipped {summary(missed)}: it quantizes nn.Linear and Conv1D layers with no forward of their own, "
            "not fused experts or convolutions. Name their modules in `skip` to accept that.",
            stacklevel=3,
        )
    return chosen


def summary(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))


def placeholder(module: nn.Module, recipe: Recipe, backend: str = "auto") -> BOF4Linear:
    """With the module's bias, and with weights on the meta device."""
    weight = matrix(module)
    layer = BOF4Linear(weight.shape[1], len(weight), False, "meta", weight.dtype, config=recipe, backend=backend)
    parameters_of(layer)["bias"], layer._from_conv1d = parameters_of(module)["bias"], isinstance(module, Conv1D)
    vars(layer)[private.INITIALIZED] = True
    return layer


def quantized(
    module: nn.Module,
    name: str,
    recipe: Recipe,
    backend: str = "auto",
    moments: Tensor | None = None,
    weight: Tensor | None = None,
) -> BOF4Linear:
    """`weight` stands for the module's own, which is not loaded."""
    layer, weight = placeholder(module, recipe, backend), matrix(module, weight)
    layer._hold(quantize(weight, recipe, backend, f"{name}.weight", moments))
    if watch := observer.get():
        watch(name, weight, layer)
    return layer


def dense(layer: BOF4Linear, dtype: torch.dtype) -> nn.Module:
    with torch.device("meta"):
        sizes = layer.in_features, layer.out_features
        module = Conv1D(*sizes[::-1]) if layer._from_conv1d else nn.Linear(*sizes)
    weight = layer.dequantize().to(dtype)
    module.weight = nn.Parameter(weight.T.contiguous() if layer._from_conv1d else weight, requires_grad=False)
    module.bias = layer.bias
    return module


def swap(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Wherever each one stands. The new module takes over the old one's mode and hooks."""
    for old, new in replacements.items():
        private.move_hooks(old, new)
        new.training = old.training
        if (hook := private.device_hook(old)) is not None:
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(new, hook)
    for parent in list(model.modules()):
        for name, child in list(private.children_of(parent).items()):
            if child in replacements:
                parent.register_module(name, replacements[child])
                if name == "base_layer" and hasattr(parent, "fan_in_fan_out"):  # PEFT's mark of a Conv1D
                    vars(parent)["fan_in_fan_out"] = isinstance(replacements[child], Conv1D)
