"""Finds out who reads or changes the gradients between two micro-batches, while a prefix's part is held back."""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import pytree
from centrifuge._runtime.sharding import is_sharded, local
from centrifuge._training.provenance import homes

TURN_OFF = "To share within each micro-batch alone, patch with whole_step=False."
INCOMPLETE = (
    "This gradient is incomplete. Centrifuge computes a shared prefix's gradient with the last micro-batch that has "
    "the prefix, and that one's backward has not run. Run all micro-batches of a step before you read or change a "
    f"gradient, or call zero_grad() to start anew. {TURN_OFF}"
)
_REDUCERS = "torch.distributed.fsdp.", "torch.nn.parallel.", "deepspeed.", "centrifuge."
_TRAINERS_REDUCER = "Trainer._sync_replicated_trainable_parameters.<locals>.average_gradient"
_METADATA = {
    *(getattr(Tensor, x).__get__ for x in ("shape", "dtype", "device", "ndim", "layout", "is_sparse", "is_cuda")),
    *(getattr(Tensor, x).__get__ for x in ("requires_grad", "grad_fn", "is_cpu")),
    *(Tensor.size, Tensor.dim, Tensor.numel),
}


def only_reduces(hook: Any) -> bool:
    """Whether a parameter's hook is that of DDP, FSDP or DeepSpeed, which add gradients up over the ranks."""
    if getattr(hook, "__qualname__", None) == _TRAINERS_REDUCER:
        return True
    return next(homes(hook)).startswith(_REDUCERS)


def hook_tables(parameters: Iterable[nn.Parameter], with_accumulators: bool = True) -> list[dict[int, Any]]:
    """The hooks that see the parameters' gradients. Those on the accumulating nodes take longer to find."""
    tables = []
    for p in parameters:
        if p.requires_grad:
            tables += private.parameter_hooks(p)
            if with_accumulators and not is_sharded(p):
                tables += private.accumulator_hooks(p)
    return tables


def hook_obstacle(parameters: Iterable[nn.Parameter], with_accumulators: bool = True) -> str | None:
    """Why each backward must be the stock model's, if a hook sees its gradient."""
    for table in hook_tables(parameters, with_accumulators):
        for hook in table.values():
            if not only_reduces(hook):
                name = getattr(hook, "__name__", type(hook).__name__)
                return (
                    f"a hook on a parameter ({name}) sees each micro-batch's gradient. Remove it, or move its work to "
                    "just before the optimizer's step"
                )
    return None


class _Incomplete(Tensor):
    """Takes the place of a gradient for good, and raises at any use."""

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(INCOMPLETE)


def spoil(parameters: Iterable[nn.Parameter]) -> None:
    for p in parameters:
        if p.requires_grad:
            p.grad = private.without_memory(_Incomplete, p.shape, dtype=p.dtype, device=p.device)


class _Cover(Tensor):
    """Takes the place of a gradient for a while, and reports each use from Python.

    Autograd and DDP use it from C++, only to add to it or to move it. They get the gradient itself.
    """

    gradient: Tensor
    on_use: Callable[[], None]
    was_moved = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(func, "overloadpacket"):  # a dispatch mode, such as a FLOP counter, passes on a call from C++
            return cls.__torch_dispatch__(func, types, args, kwargs)

        def used(cover: _Cover) -> Tensor:
            if func not in _METADATA:
                cover.on_use()
            return cover.gradient

        args, kwargs = pytree.tree_map_only(cls, used, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def passed_on(cover: _Cover) -> Tensor:
            cover.was_moved = True
            return cover.gradient

        args, kwargs = pytree.tree_map_only(cls, passed_on, (args, kwargs or {}))
        return func(*args, **kwargs)


class Change(enum.Enum):
    NONE = enum.auto()
    CLEARED = enum.auto()  # all are None, as after `zero_grad()`
    OTHER = enum.auto()


class _Mark(NamedTuple):
    parameter: nn.Parameter
    gradient: Tensor
    version: int
    cover: _Cover | None


class GradientWatch:
    """Watches the parameters' gradients from the end of one backward to the start of the next.

    Each is marked by its identity and its version, and covered, which also shows reads and writes to `.data`. FSDP1
    handles its gradients in Python, so there the marks must do.
    """

    def __init__(self, parameters: list[nn.Parameter], on_use: Callable[[], None]) -> None:
        self.parameters = parameters
        self._on_use = on_use
        self.is_covered = False
        self._is_fsdp1 = any(map(private.is_flattened, parameters))
        self._marks: list[_Mark] = []

    def start(self) -> None:
        self.stop()
        for p in self.parameters:
            if (gradient := p.grad) is not None and not isinstance(gradient, _Incomplete):
                cover = None if self._is_fsdp1 else self._cover_for(gradient)
                self._marks.append(_Mark(p, gradient, private.version_of(gradient), cover))
        self.cover()

    def _cover_for(self, gradient: Tensor) -> _Cover:
        cover = private.without_memory(_Cover, gradient.shape, dtype=gradient.dtype, device=gradient.device)
        cover.gradient = gradient
        cover.on_use = self._on_use
        return cover

    def cover(self) -> None:
        self.is_covered = not self._is_fsdp1
        for p, gradient, _, cover in self._marks:
            if cover is not None and p.grad is gradient:
                p.grad = cover

    def uncover(self) -> None:
        self.is_covered = False
        for p, gradient, _, cover in self._marks:
            if cover is not None and p.grad is cover:
                p.grad = gradient

    def change(self) -> Change:
        """What has happened to the gradients since the start."""
        if self._marks and all(mark.parameter.grad is None for mark in self._marks):
            return Change.CLEARED
        for p, gradient, version, cover in self._marks:
            if cover is not None and cover.was_moved:
                continue
            is_replaced = cover is not None and p.grad is not cover and p.grad is not gradient
            is_in_bucket = cover is not None and private.base_of(gradient) is not None  # of DDP, with one version
            if is_replaced or (private.version_of(gradient) != version and not is_in_bucket):
                return Change.OTHER
        return Change.NONE

    def stop(self) -> None:
        self.uncover()
        self._marks = []

    def are_all_zero(self) -> bool:
        """False if there are none to look at. This waits for the device."""
        found = [p.grad for p in self.parameters if p.grad is not None]
        return bool(self.parameters) and not any(isinstance(x, _Incomplete) or local(x).any() for x in found)
