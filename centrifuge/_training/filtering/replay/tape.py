"""What a layer's dense pass and its replay share: which ops are recorded, and under what names.

Both passes run the layer's own code under a `TorchFunctionMode`. A GEMM that is not recorded is
computed again on the kept rows, which is slower and never wrong.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from centrifuge._bof4.grouped import TapeHook
from centrifuge._runtime import private
from centrifuge._runtime.inputs import autocast_inputs
from centrifuge._runtime.private import ALL_GATHER, ALL_REDUCE
from centrifuge._training.filtering.replay.plan.script import Script
from centrifuge._training.filtering.replay.routing import INDEXING, Routing
from centrifuge._training.ops.passes import Attention
from centrifuge._training.packing.arguments import NotRowWise, tensors_in
from centrifuge._training.packing.trials import DRAWS

Func = Callable[..., Any]
BOF4 = TapeHook

_MATMULS = {torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__}
_GEMMS = {F.linear, torch.addmm, private.grouped_mm, *_MATMULS}
_TOPK = {torch.topk, Tensor.topk}
_SPECIAL, _LOOK = "special", "look"
# These read no values, and nothing that a script leaves out.
_LOOKS = {
    *(getattr(Tensor, x).__get__ for x in "shape dtype device ndim requires_grad is_cuda is_cpu is_meta".split()),  # noqa: SIM905
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__, Tensor.is_contiguous),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.element_size, torch.promote_types, torch.result_type),
}

CHANGED = (
    "it ran other operations than in its forward pass. If a hook, an adapter or a setting was switched "
    "in between, switch it after the backward"
)


class ReplayError(NotRowWise):
    """Why a layer cannot be replayed. `refusals` adds the layer's name."""


class refusals:
    """A context in which a `ReplayError` becomes the refusal of this layer."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, reason: BaseException | None, __: object) -> None:
        if isinstance(reason, NotRowWise):
            raise NotImplementedError(
                f"Centrifuge cannot replay {self.name} on the kept rows: {reason}. "
                "Patch with drop=0, or centrifuge.unpatch(model) restores the stock backward."
            ) from reason.__cause__


class Gemm(NamedTuple):
    x: Tensor
    weight: Tensor  # [out, in], or a stack of matrices for a grouped GEMM
    bias: Tensor | None = None
    offsets: Tensor | None = None
    quantized: tuple[Any, ...] = ()  # the arguments of BOF4's product; `weight` is then the codes


class Record(NamedTuple):
    """One op's result. With neither `tensors` nor `kept`, the replay must compute it."""

    tensors: tuple[Tensor, ...] = ()  # of all rows
    kept: tuple[Tensor, ...] = ()  # of the rows that were chosen before the forward pass
    attention: Attention | None = None
    computable: bool = False  # the replay could do without it
    routed: bool = False
    whole: bool = False  # random numbers that all tokens share
    unread: bool = False  # the backward does not depend on its value; `tensors` has at most one row, of zeros


Records = dict[Hashable, Record]


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, describe: Callable[[], Attention]) -> Tensor | None:
    """Attention on the tape that is running, as [batch, seq, heads, dim]. None if there is no tape."""
    if has_torch_function((q,)):
        return handle_torch_function(attend, (q,), q, k, v, sinks, describe)
    return None


def as_gemm(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Gemm | None:
    if func is BOF4.product:
        return Gemm(args[0], args[1].codes, args[2], None, args)
    if func is BOF4.grouped:
        return Gemm(args[0], args[1].codes, None, args[2], args)
    if func not in _GEMMS:
        return None
    if func is F.linear and not kwargs:
        gemm = Gemm(*args)
    elif func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        gemm = Gemm(given["input"], given["weight"], given.get("bias"))
    elif func is private.grouped_mm and len(args) == 2 and args[1].dim() == 3 and kwargs.get("offs") is not None:
        return Gemm(args[0], args[1], None, kwargs["offs"])
    elif func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
        gemm = Gemm(args[1], args[2].T, args[0])
    elif func in _MATMULS and not kwargs and args[1].dim() == 2:
        gemm = Gemm(args[0], args[1].T)
    else:
        return None
    plain_bias = gemm.bias is None or gemm.bias.shape == gemm.weight.shape[:1]
    return gemm if gemm.weight.dim() == 2 and gemm.x.is_floating_point() and plain_bias else None


def _is_plain_collective(func: Func) -> bool:
    """Such as `torch.distributed.all_reduce`. DTensor has collectives of its own."""
    return getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"


@functools.lru_cache(maxsize=4096)
def _kind_of(func: Func) -> str:
    collective = private.op_name(func) in (ALL_REDUCE, ALL_GATHER) or _is_plain_collective(func)
    listed = func in (attend, BOF4.product, BOF4.grouped, F.dropout) or func in _GEMMS or func in DRAWS or func in _TOPK
    if listed or collective:
        return _SPECIAL
    return _LOOK if func in _LOOKS else "plain"


class Pass(TorchFunctionMode):
    def __init__(
        self, shape: tuple[int, ...], parameters: dict[int, int], records: dict[Hashable, Record], script: Script
    ) -> None:
        """`parameters` numbers the layer's parameters by their ids, alike in both passes."""
        super().__init__()
        self.shape, self.parameters, self.records, self.script = shape, parameters, records, script
        self.calls: dict[Hashable, int] = {}
        self.routing = Routing(shape[0] * shape[1])

    def __torch_function__(self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            self.script.obstacle = "part of it is compiled"
            self.script.floats.update(x for x in args if type(x) is float and x == x)
            out = self._record(func, args, kwargs)
        elif (kind := _kind_of(func)) is _LOOK:
            return func(*args, **kwargs)
        else:
            out = self._record(func, args, kwargs) if kind is _SPECIAL else func(*args, **kwargs)
            self.script.note(func, args[:-1] if func is attend else args, kwargs, out)
        if func is not attend and (self.routing.has_begun or func in INDEXING):
            self.routing.note(func, args, out)
        return out

    def _record(self, func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is attend:
            *qkv, sinks, describe = args
            return self.attention(self.key("attention"), autocast_inputs(*qkv), sinks, describe)
        if (gemm := as_gemm(func, args, kwargs)) and (key := self._gemm_key(gemm)):
            out = self.gemm(key, gemm, lambda: func(*args, **kwargs))
        elif func is F.dropout and kwargs["training"] and kwargs["p"] > 0:
            out = self.dropout(self.key("dropout"), args[0], kwargs["p"])
            out = args[0].copy_(out) if kwargs["inplace"] else out
        elif func in DRAWS:
            out = self.draw(self.key("draw"), func, args, kwargs)
        elif func in _TOPK and not self.routing.is_routed(args[0]):
            dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
            out = self.topk(self.key("topk"), args[0], dim, lambda: func(*args, **kwargs))
        elif (name := private.op_name(func)) in (ALL_REDUCE, ALL_GATHER):
            out = self.collective(self.key(name), name, args, lambda: func(*args, **kwargs))
        elif _is_plain_collective(func) and any(map(self._has_rows, tensors_in((args, kwargs)))):
            raise ReplayError(
                "it exchanges rows with other ranks, which may keep other rows. Use tensor parallelism through "
                "DTensor, as transformers 5.17 and later do"
            )
        else:
            out = func(*args, **kwargs)
        return out

    def _has_rows(self, x: Tensor) -> bool:
        return self.is_routed(x) or self.by_token(x) is not None

    def key(self, kind: Hashable) -> Hashable:
        count = self.calls[kind] = self.calls.get(kind, 0) + 1
        return kind, count

    def _gemm_key(self, gemm: Gemm) -> Hashable:
        """Names a GEMM by its weight, as the replay skips the experts that no kept row chose."""
        if id(gemm.weight) in self.parameters:
            return self.key((self.parameters[id(gemm.weight)], 0))
        owner = private.base_of(gemm.weight)
        if owner is not None and id(owner) in self.parameters:
            return self.key((self.parameters[id(owner)], gemm.weight.storage_offset() - owner.storage_offset()))
        return None if self.is_routed(gemm.x) else self.key("computed weight")

    def is_routed(self, x: Tensor) -> bool:
        return self.routing.is_routed(x) and not (x.dim() > 2 and x.shape[:2] == self.shape)

    def by_token(self, x: Tensor) -> Tensor | None:
        """x as [batch, seq, ...], if it has one row for each token in their order."""
        shape = x.shape
        if len(shape) > 2 and (shape[0], shape[1]) == self.shape:
            return x
        if len(shape) > 1 and shape[0] == self.shape[0] * self.shape[1] and not self.routing.is_routed(x):
            return x.unflatten(0, self.shape)
        return None

    def routes(self, gemm: Gemm, tokens: Tensor) -> Tensor:
        """One number for each row of a routed GEMM, from its token and its expert."""
        if gemm.offsets is None:
            return tokens.long()
        row = torch.arange(len(tokens), device=tokens.device, dtype=gemm.offsets.dtype)
        return tokens * (len(gemm.offsets) + 1) + torch.searchsorted(gemm.offsets, row, right=True)

    def attention(self, key: Hashable, qkv: list[Tensor], sinks: Tensor | None, describe: Func) -> Tensor:
        raise NotImplementedError

    def gemm(self, key: Hashable, gemm: Gemm, compute: Func) -> Tensor:
        raise NotImplementedError

    def dropout(self, key: Hashable, x: Tensor, p: float) -> Tensor:
        raise NotImplementedError

    def draw(self, key: Hashable, func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        raise NotImplementedError

    def topk(self, key: Hashable, x: Tensor, dim: int, compute: Func) -> Any:
        raise NotImplementedError

    def collective(self, key: Hashable, name: str, args: tuple[Any, ...], compute: Func) -> Tensor:
        raise NotImplementedError
