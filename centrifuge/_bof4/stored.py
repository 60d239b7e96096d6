"""How a module holds 4-bit weights: as parameters that cannot be trained, and say so."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._bof4 import libraries, storage
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.products import INT8
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.weight import NOT_TRAINABLE
from centrifuge._runtime.inputs import autocast_inputs
from centrifuge._runtime.private import parameters_of
from centrifuge._runtime.sharding import is_sharded


class Frozen(nn.Parameter):
    """Parameters, not buffers: FSDP2 shards those, and DDP does not send them again at every step."""

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise NotImplementedError(NOT_TRAINABLE)
        self.__class__ = Frozen
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.data, False)


class Trainable(Frozen):
    """A parameter of a weight that nobody has frozen, and that will train once it is dequantized.

    A class survives every copy.
    """


def hold(module: nn.Module, prefix: str, packed: Packed, trainable: bool) -> None:
    libraries.fit()
    parameters_of(module).pop(prefix + "column_scales", None)
    for name, x in packed.named().items():
        parameters_of(module)[prefix + name] = (Trainable if trainable else Frozen)(x.data, False)


def mark(module: nn.Module) -> None:
    """Gives the 4-bit tensors their class back, after a loader has put plain parameters there."""
    libraries.fit()
    for p in parameters_of(module).values():
        if type(p) is nn.Parameter and not p.is_floating_point():
            p.__class__ = Trainable


def even_sharded(module: nn.Module, prefix: str) -> Packed:
    own: Any = parameters_of(module)
    return Packed(*[own.get(prefix + name) for name in Packed._fields])


def held(module: nn.Module, prefix: str) -> Packed:
    packed = even_sharded(module, prefix)
    if type(packed.codes) not in (Frozen, Trainable, nn.Parameter) and is_sharded(packed.codes):
        raise NotImplementedError(
            f"This {type(module).__name__} is sharded across ranks, so its weight exists only in its own forward and "
            "backward under FSDP2. Add adapters before sharding, and merge them in one process. "
            "Tensor parallelism is not supported."
        )
    return packed


def take(module: nn.Module, own: str, state: Mapping[str, Tensor], prefix: str, *sizes: int) -> dict[str, Tensor]:
    """Checks a matrix in a state_dict, and gives the module's parameters its shapes, which may be others."""
    given = [state[key] for name in storage.NAMES if (key := storage.key_of(prefix + own, name)) in state]
    if not given or any(x.is_meta or is_sharded(x) for x in given):
        return {}
    packed, table = storage.read(state, prefix + own, *sizes), parameters_of(module)
    if packed.column_scales is None:
        table.pop(own + "column_scales", None)
    for name, x in packed.named().items():
        p = table.setdefault(own + name, Frozen(table[own + "codes"].new_empty(0), False))
        if p.shape != x.shape:
            p.data = p.new_empty(x.shape)
    return {prefix + own + name: x for name, x in packed.named().items()}


def computing(x: Tensor, recipe: Recipe, backend: str) -> tuple[Tensor, str, torch.dtype]:
    """The input in the dtype of the product, the back end, and the dtype of the result."""
    x = x if x.is_meta else autocast_inputs(x)[0]
    if recipe.compute_dtype != INT8:
        return x if recipe.compute_dtype is None else x.to(getattr(torch, recipe.compute_dtype)), backend, x.dtype
    if backend not in ("auto", "cpu"):
        raise NotImplementedError(f'compute_dtype="int8" has no kernel for backend={backend!r}; use the CPU\'s')
    return x, INT8, x.dtype


def converted(fn: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What a module's `to`, `half` or the like makes of a float of this dtype."""
    if fn(torch.empty(0, dtype=torch.uint8, device=device)).dtype != torch.uint8:
        raise TypeError("Module.type() would cast the codes of BOF4 weights; use .to(dtype)")
    return fn(torch.empty(0, dtype=dtype, device=device)).dtype
