"""What a module's forward and its replay share: which ops are recorded, and under what keys.

A tape is a `TorchFunctionMode`. Mostly it is on only inside the modules that hold a matrix. It is on for a whole layer
if that draws noise, routes tokens or talks to other ranks, as those results must be the same both times.
A GEMM that is not recorded is computed again on the kept rows, which is slower and never wrong.
"""

from collections.abc import Callable, Hashable, Set
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._bof4.grouped import TapeHook as BOF4
from centrifuge._runtime import private
from centrifuge._runtime.sharding import is_collective, is_plain_collective
from centrifuge._training.layers.noise import DRAWS
from centrifuge._training.layers.routing import INDEXING, Routing
from centrifuge._training.layers.unit import Code, Unit, running
from centrifuge._training.ops.passes import Attention
from centrifuge._training.packing.arguments import NotRowWise, cannot_replay, tensors_in

_MATMULS = {torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__}
_GEMMS = {F.linear, torch.addmm, private.grouped_mm, BOF4.product, BOF4.grouped, *_MATMULS}
_TOPK = {torch.topk, Tensor.topk}
_RECORDED = {F.dropout, *_GEMMS, *DRAWS, *_TOPK}

CHANGED = (
    "it ran other operations than in its forward pass. If a hook, an adapter or a setting was switched "
    "in between, switch it after the backward"
)


class ReplayError(NotRowWise):
    """Why a module cannot be replayed. `refusals` adds its name."""


class refusals:
    """A context in which a `ReplayError` becomes the refusal of the module with this name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, reason: BaseException | None, __: object) -> None:
        if isinstance(reason, NotRowWise):
            raise cannot_replay(self.name, reason) from reason.__cause__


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


class Watched(NamedTuple):
    """The modules inside a layer that hold a matrix."""

    units: Set[Unit]
    linears: Set[Unit]  # those whose call is `F.linear` and no more, so that a tape can make it itself


class Scope(NamedTuple):
    """Where a tape looks, in one module's call."""

    parameters: Set[int]  # the ids of the module's
    watched: Watched | None  # inside which it is on. None: everywhere


def as_gemm(func: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Gemm | None:
    if func is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs if kwargs else None
        gemm = Gemm(*args) if named is None else Gemm(named["input"], named["weight"], named.get("bias"))
    elif func is BOF4.product:
        return Gemm(args[0], args[1].codes, args[2], None, args)
    elif func is BOF4.grouped:
        return Gemm(args[0], args[1].codes, None, args[2], args)
    elif func is private.grouped_mm and len(args) == 2 and args[1].dim() == 3 and kwargs.get("offs") is not None:
        return Gemm(args[0], args[1], None, kwargs["offs"])
    elif func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
        gemm = Gemm(args[1], args[2].T, args[0])
    elif func in _MATMULS and not kwargs and args[1].dim() == 2:
        gemm = Gemm(args[0], args[1].T)
    else:
        return None
    has_plain_bias = gemm.bias is None or gemm.bias.shape == gemm.weight.shape[:1]
    return gemm if gemm.weight.dim() == 2 and gemm.x.is_floating_point() and has_plain_bias else None


class Tape(TorchFunctionMode):
    """For one call on rows of this `shape`. A subclass says what happens to each kind of op."""

    def __init__(self, shape: tuple[int, ...], scope: Scope, records: Records) -> None:
        super().__init__()
        self.shape = shape
        self.scope = scope
        self.records = records
        self.routing = Routing(shape[0] * shape[1])
        self._calls: dict[Hashable, int] = {}
        self._is_on = False

    def run(self, code: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the module's code. Meanwhile the units inside it hand their calls to this tape."""
        token = running.set(self)
        try:
            if self.scope.watched is not None:
                return code(*args, **kwargs)
            with self:
                return code(*args, **kwargs)
        finally:
            running.reset(token)

    def takes(self, unit: Unit) -> bool:
        return self.scope.watched is not None and unit in self.scope.watched.units and not self._is_on

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.scope.watched is not None
        if unit in self.scope.watched.linears and len(args) == 1:
            parameters = private.parameters_of(unit.module)
            gemm = Gemm(args[0], parameters["weight"], parameters["bias"])
            return self.gemm(self.key(id(gemm.weight)), gemm, lambda: F.linear(gemm.x, gemm.weight, gemm.bias))
        self._is_on = True
        try:
            with self:
                return unit.stock(*args, **kwargs)
        finally:
            self._is_on = False

    def __torch_function__(self, func: Code, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RECORDED:
            out = self._recorded(func, args, kwargs)
        elif is_collective(func):
            out = self._exchange(func, args, kwargs)
        else:
            out = func(*args, **kwargs)
        if self.routing.has_begun or func in INDEXING:
            self.routing.note(func, args, kwargs, out)
        return out

    def _recorded(self, func: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def compute() -> Any:
            return func(*args, **kwargs)

        if func in _GEMMS:
            gemm = as_gemm(func, args, kwargs)
            key = gemm and self._gemm_key(gemm)
            return self.gemm(key, gemm, compute) if gemm and key else compute()
        if func is F.dropout:
            if not (kwargs["training"] and kwargs["p"] > 0):
                return compute()
            out = self.dropout(self.key("dropout"), args[0], kwargs["p"])
            return args[0].copy_(out) if kwargs["inplace"] else out
        if func in DRAWS:
            return self.draw(self.key("draw"), func, args, kwargs)
        if self.routing.is_routed(args[0]):
            return compute()
        dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        return self.topk(self.key("topk"), args[0], dim, compute)

    def _exchange(self, func: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_plain_collective(func):
            name = private.op_name(func)
            return self.collective(self.key(name), name, args, lambda: func(*args, **kwargs))
        if any(self.is_routed(x) or self.by_token(x) is not None for x in tensors_in((args, kwargs))):
            raise ReplayError(
                "it exchanges rows with other ranks, which may keep other rows. Use tensor parallelism through "
                "DTensor, as transformers 5.17 and later do"
            )
        return func(*args, **kwargs)

    def key(self, kind: Hashable) -> Hashable:
        """The key of the next op of this kind."""
        count = self._calls[kind] = self._calls.get(kind, 0) + 1
        return kind, count

    def _gemm_key(self, gemm: Gemm) -> Hashable:
        """Names a GEMM by its weight, as the replay skips the experts that no kept row chose."""
        if id(gemm.weight) in self.scope.parameters:
            return self.key(id(gemm.weight))
        owner = private.base_of(gemm.weight)
        if owner is not None and id(owner) in self.scope.parameters:
            return self.key((id(owner), gemm.weight.storage_offset() - owner.storage_offset()))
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

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, kernels: Callable[[], Attention]
    ) -> Tensor:
        """From SDPA's layout to [batch, seq, heads, dim]."""
        raise NotImplementedError

    def gemm(self, key: Hashable, gemm: Gemm, compute: Code) -> Tensor:
        raise NotImplementedError

    def dropout(self, key: Hashable, x: Tensor, p: float) -> Tensor:
        raise NotImplementedError

    def draw(self, key: Hashable, func: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        raise NotImplementedError

    def topk(self, key: Hashable, x: Tensor, dim: int, compute: Code) -> Any:
        raise NotImplementedError

    def collective(self, key: Hashable, name: str, args: tuple[Any, ...], compute: Code) -> Tensor:
        raise NotImplementedError
