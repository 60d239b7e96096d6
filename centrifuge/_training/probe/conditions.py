"""The conditions under which the probe calls a module: apart from the pass, with no noise, and with no gate shut."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from centrifuge._runtime import private
from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.rollback import Rollback
from centrifuge._runtime.sharding import is_collective, is_sharded, map_rows
from centrifuge._runtime.swapping import all_swapped, swapped
from centrifuge._training.layers import checkpoints
from centrifuge._training.layers.noise import DRAWS, noise_settings
from centrifuge._training.layers.survey import Structure
from centrifuge._training.packing import hooks
from centrifuge._training.packing.arguments import NotRowWise, Unsupported

_ROUTING = {
    *("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "multinomial"),
    *("nonzero", "argwhere", "cumsum", "bincount", "histc", "one_hot", "unique"),
}
_FP8_CLASS = re.compile("float8|fp8|mx_formats", re.IGNORECASE)
_SMALL = 2**16  # elements of a parameter that may be a gate
_PERTURBATION = 0.05
FP8_TOLERANCE = 0.5  # fp8 has three bits or fewer, and a tensor's scale depends on all of its rows


def tolerance(results: list[Tensor], device: torch.device, floor: float) -> float:
    """The relative error that rounding explains in these results."""
    kind = device.type
    dtypes = {x.dtype for x in results if x.is_floating_point()}
    dtypes.add(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)
    if kind != "cpu":
        floor = 4e-3  # a GPU may use TF32 at one size and not at another
    return max(floor, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


def _keep(x: Tensor) -> Tensor:
    return x.detach()


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Hides a call from the pass's random generators, offloading, autocast cache and compiler."""
    random_state = RandomState.of(device)
    kind = device.type
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(_keep, lambda x: x),
            torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        random_state.restore()


@contextmanager
def without_trace(structure: Structure, device: torch.device) -> Iterator[None]:
    """No user's hook sees the pass, and nothing that it changes stays. No layer is skipped at random."""
    noise_outside = noise_settings([structure.modules[0], *structure.outside])
    wrappers = structure.checkpoints
    if structure.config is None:  # one around a plain model's SDPA would run that again without us, and must fail
        inside = {module for unit in structure.layers for module in unit.modules}
        wrappers = [wrapper for wrapper in wrappers if wrapper not in inside]
    with (
        torch.no_grad(),
        isolated(device),
        private.without_hooks(structure.modules[1:], hooks.is_foreign),
        checkpoints.turned_off((unit.module for unit in structure.layers), wrappers),
        all_swapped((*setting, 0.0) for setting in noise_outside),
        Rollback(structure.modules),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # of a reentrant checkpoint
        yield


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
    """Notes what kinds of op an `isolated` call on rows of this `shape` runs, and turns its noise off.

    Noise is harmless if each row has its own, or all share one number.
    """

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        super().__init__()
        self.shape = shape
        self.device = device
        self.seen: set[str] = set()  # names of `Behaviour`'s fields
        self._has_graph = torch.is_grad_enabled()

    def _dropout(self, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if training and p > 0:
            self.seen.add("has_dropout" if x.shape[:2] == self.shape else "has_other_noise")
            if self._has_graph and not (torch.is_grad_enabled() and private.saving_hook() is _keep):
                self.seen.add("has_checkpointed_dropout")
        return x

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        random_state = RandomState.of(self.device)
        out = func(*args, **kwargs)
        random_state.restore()
        if out.numel() > 1 and out.shape[:2] != self.shape and len(out) != self.shape.numel():
            raise NotRowWise(f"it draws random numbers of shape {list(out.shape)}, not a row for each token")
        self.seen.add("has_other_noise")
        out.detach().fill_(1)
        return out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return self._dropout(*args, **kwargs)
        if func in DRAWS:
            return self._draw(func, args, kwargs)
        name = getattr(func, "__name__", "")
        if name.startswith(("all_to_all", "reduce_scatter")):
            raise Unsupported(
                "Centrifuge cannot skip tokens in a layer that sends them to other ranks, as under expert parallelism."
            )
        out = func(*args, **kwargs)
        if name in _ROUTING or (name == "where" and len(args) == 1):
            self.seen.add("routes")
        elif name in ("to", "type") and _is_fp8(out) and not _is_fp8(args[0]):
            self.seen.add("uses_fp8")
        elif is_collective(func):
            self.seen.add("communicates")
        return out
