"""The conditions under which the probe calls a module: apart from the pass, with no noise, and with no gate shut."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from centrifuge._runtime import private
from centrifuge._runtime.sharding import is_sharded, map_rows
from centrifuge._runtime.swapping import swapped
from centrifuge._training.packing.arguments import NotRowWise, Unsupported

FILLS = {Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_}
DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli, *FILLS}
_ROUTING = {
    *("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "multinomial"),
    *("nonzero", "argwhere", "cumsum", "bincount", "histc", "one_hot", "unique"),
}
_FP8_CLASS = re.compile("float8|fp8|mx_formats", re.IGNORECASE)
_SMALL = 2**16  # elements of a parameter that may be a gate
_PERTURBATION = 0.05


def random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def random_rewinder(device: torch.device, needed: bool = True) -> Callable[[], None]:
    """What sets the generators back to where they are now."""
    state = random_state(device) if needed else []

    def rewind() -> None:
        for x, put in zip(state, (torch.set_rng_state, lambda x: torch.cuda.set_rng_state(x, device)), strict=False):
            put(x)

    return rewind


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Hides a call from the pass's random generators, offloading, autocast cache and compiler."""
    rewind, kind = random_rewinder(device), device.type
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
            torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        rewind()


def has_fp8_classes(modules: list[nn.Module]) -> bool:
    """A weight of a class of its own may round inside an op, where an `Observer` does not see it."""
    kinds = {type(x) for module in modules for x in (module, *private.parameters_of(module).values())}
    return any(_FP8_CLASS.search(f"{kind.__module__}.{kind.__name__}") for kind in kinds)


def _weights(modules: list[nn.Module]) -> Iterator[tuple[dict[str, Any], str]]:
    """Where each float weight is held. Those under an FSDP1 wrapper or ZeRO-3 have no values before their call."""
    wrapped = {x for module in modules if isinstance(module, private.fsdp1()) for x in private.modules_of(module)}
    for module in modules:
        if module in wrapped:
            continue
        for table in (private.parameters_of(module), vars(module)):
            for name, x in table.items():
                is_weight = type(x) is nn.Parameter or is_sharded(x) or private.is_flattened(x)
                if is_weight and x.is_floating_point() and x.itemsize > 1 and not (x.is_meta or hasattr(x, "ds_id")):
                    yield table, name


@torch.no_grad()
def perturbed(modules: list[nn.Module]) -> ExitStack:
    """Adds noise to the small weights and to those that are all zero, until the result is closed.

    A branch that starts shut would pass any test, and open with the first optimizer step.
    """
    generator = torch.Generator().manual_seed(0)

    def with_noise(x: Tensor) -> Tensor:
        return x + _PERTURBATION * torch.randn(x.shape, generator=generator, device="cpu").to(x)

    with ExitStack() as stack:
        for table, name in list(_weights(modules)):
            x = table[name]
            if x.numel() > _SMALL and (is_sharded(x) or x.any()):
                continue
            noisy = map_rows(x.detach(), 0, with_noise)
            if is_sharded(x) or private.is_flattened(x):
                stack.enter_context(swapped(table, name, nn.Parameter(noisy, x.requires_grad)))
            else:  # it stays the same object, as a module may hook it in its first call
                stack.callback(setattr, x, "data", x.data)
                x.data = noisy
        return stack.pop_all()


def _is_fp8(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.itemsize == 1


class Observer(TorchFunctionMode):
    """Notes what kinds of op a call on rows of this `shape` runs, and turns its noise off.

    Noise is harmless if each row has its own, or all share one number.
    """

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape, self.routes, self.uses_fp8 = shape, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func is F.dropout:
            return args[0]
        if name.startswith(("all_to_all", "reduce_scatter")):
            raise Unsupported("Centrifuge cannot pack rows that sequence and expert parallelism deal out across ranks.")
        out = func(*args, **(kwargs or {}))
        self.routes |= name in _ROUTING or (name == "where" and len(args) == 1)
        self.uses_fp8 |= name in ("to", "type") and _is_fp8(out) and not _is_fp8(args[0])
        if func in DRAWS:
            if out.numel() > 1 and out.shape[:2] != self.shape and len(out) != self.shape.numel():
                raise NotRowWise(f"it draws random numbers of shape {list(out.shape)}, not a row for each token")
            out.detach().fill_(1)
        return out
