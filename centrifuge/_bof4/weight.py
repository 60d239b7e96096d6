"""The `weight` of a BOF4Linear: a tensor with no memory, for code that expects an `nn.Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.private import pytree

NOT_TRAINABLE = (
    "BOF4's 4-bit weights cannot be trained. Add LoRA adapters; or leave the layers that should train dense, with "
    "BOF4Config(skip=...), as for PEFT's modules_to_save; or call model.dequantize()."
)


def refuse_write(_: Tensor) -> None:
    raise NotImplementedError(
        "A view of a BOF4Linear's weight is read-only. Change layer.dequantize(), and assign that to layer.weight."
    )


class Weight(private.ParameterView):
    """Every op on it runs on the result of `read`. An op in place then calls `write`, as PiSSA's start needs."""

    def __init__(
        self, like: Tensor, device: torch.device, read: Callable[[], Tensor], write: Callable[[Tensor], None]
    ) -> None:
        self.read, self.write = read, write

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given, names = (args, kwargs or {}), [argument.name for argument in private.schema_of(func).arguments]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0], args[0].device, args[0].read, args[0].write)
        dense = {id(x): x.read() for x in pytree.tree_leaves(given) if isinstance(x, cls)}
        plain_args, plain_kwargs = pytree.tree_map_only(cls, lambda x: dense[id(x)], given)
        out = func(*plain_args, **plain_kwargs)
        if func.is_view:
            return pytree.tree_map_only(Tensor, lambda x: cls(x, x.device, lambda: x, refuse_write), out)
        values = dict(zip(names, args, strict=False)) | given[1]
        written = [
            values.get(a.name) for a in private.schema_of(func).arguments if a.alias_info and a.alias_info.is_write
        ]
        originals = {id(dense[id(x)]): x for x in pytree.tree_leaves(written) if isinstance(x, cls)}
        for x in originals.values():
            x.write(dense[id(x)])
        return pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), out)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `weight.data += delta` ends by assigning it to itself
            self.write(value)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise NotImplementedError(NOT_TRAINABLE)
        return self

    def tolist(self) -> list[Any]:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BOF4 weight({list(self.shape)}, dtype={self.dtype}, device={self.device})"
