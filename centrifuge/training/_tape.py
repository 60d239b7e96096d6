"""Records a layer's costly and random results, and hands the kept rows of them back to its replay.

Both passes run the layer's own code under a `TorchFunctionMode`. A GEMM that is not recorded is
computed again on the kept rows, which is slower and never wrong.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from centrifuge.ops._attention_passes import Attention, Saved, autocast_inputs
from centrifuge.ops._rows import Rows
from centrifuge.training._recorded import RecordedAttention, RecordedGroupedMM, RecordedLinear
from centrifuge.training._routing import Routing

Func = Callable[..., Any]

_MATMULS = {torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__}
_GEMMS = {F.linear, torch.addmm, torch._grouped_mm, *_MATMULS}
_TOPK = {torch.topk, Tensor.topk}
_FILLS = {Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_}
_DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli, *_FILLS}

CHANGED = (
    "it ran other operations than in its forward pass. If an adapter or a setting was switched "
    "in between, switch it after the backward"
)


class ReplayError(Exception):
    """Why a layer cannot be replayed. `refusals` adds the layer's name."""


@contextmanager
def refusals(name: str) -> Iterator[None]:
    try:
        yield
    except ReplayError as reason:
        raise NotImplementedError(
            f"Centrifuge cannot replay {name} on the kept rows: {reason}. "
            "centrifuge.unpatch(model) restores the stock backward."
        ) from reason.__cause__


class Gemm(NamedTuple):
    x: Tensor
    weight: Tensor  # [out, in], or a stack of matrices for a grouped GEMM
    bias: Tensor | None = None
    offsets: Tensor | None = None


@dataclass
class Record:
    """`tensors` is empty where the replay must compute the result itself."""

    tensors: tuple[Tensor, ...] = ()
    attention: Attention | None = None
    is_gemm: bool = False
    routed: bool = False
    unread: bool = False  # a result whose value the backward does not need; only its dtype is kept
    versions: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.versions = [x._version for x in self.tensors]

    def was_overwritten(self) -> bool:
        return self.versions != [x._version for x in self.tensors]


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, describe: Callable[[], Attention]) -> Tensor | None:
    """Attention on the tape that is running, as [batch, seq, heads, dim]. None if there is no tape."""
    if has_torch_function((q,)):
        return handle_torch_function(attend, (q,), q, k, v, sinks, describe)
    return None


def _as_gemm(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Gemm | None:
    if func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        gemm = Gemm(given["input"], given["weight"], given.get("bias"))
    elif func is torch._grouped_mm and len(args) == 2 and args[1].dim() == 3 and kwargs.get("offs") is not None:
        return Gemm(args[0], args[1], None, kwargs["offs"])
    elif func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
        gemm = Gemm(args[1], args[2].T, args[0])
    elif func in _MATMULS and not kwargs and args[1].dim() == 2:
        gemm = Gemm(args[0], args[1].T)
    else:
        return None
    plain_bias = gemm.bias is None or gemm.bias.shape == gemm.weight.shape[:1]
    return gemm if gemm.weight.dim() == 2 and gemm.x.is_floating_point() and plain_bias else None


class _Pass(TorchFunctionMode):
    def __init__(self, shape: tuple[int, ...], parameters: dict[int, int], records: dict[Hashable, Record]) -> None:
        """`parameters` numbers the layer's parameters by their ids, alike in both passes."""
        super().__init__()
        self.shape, self.parameters, self.records = shape, parameters, records
        self.calls: Counter[Hashable] = Counter()
        self.constants: set[float] = set()  # such as an adapter's scale, which must not change between passes
        self.routing = Routing(shape[0] * shape[1])

    def __torch_function__(self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.constants.update(x for x in args if type(x) is float and x == x)
        if func is attend:
            *qkv, sinks, describe = args
            return self.attention(self.key("attention"), autocast_inputs(*qkv), sinks, describe)
        if func in _GEMMS and (gemm := _as_gemm(func, args, kwargs)) and (key := self._gemm_key(gemm)):
            out = self.gemm(key, gemm, lambda: func(*args, **kwargs))
        elif func is F.dropout and kwargs["training"] and kwargs["p"] > 0:
            out = self.dropout(self.key("dropout"), args[0], kwargs["p"])
            out = args[0].copy_(out) if kwargs["inplace"] else out
        elif func in _DRAWS:
            out = self.draw(self.key("draw"), func, args, kwargs)
        elif func in _TOPK and not self.routing.is_routed(args[0]):
            dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
            out = self.topk(self.key("topk"), args[0], dim, lambda: func(*args, **kwargs))
        else:
            out = func(*args, **kwargs)
        self.routing.note(func, args, out)
        return out

    def key(self, kind: Hashable) -> Hashable:
        self.calls[kind] += 1
        return kind, self.calls[kind]

    def _gemm_key(self, gemm: Gemm) -> Hashable:
        """Names a GEMM by its weight, as the replay skips the experts that no kept row chose."""
        owner = gemm.weight if gemm.weight._base is None or id(gemm.weight) in self.parameters else gemm.weight._base
        if id(owner) in self.parameters:
            return self.key((self.parameters[id(owner)], gemm.weight.storage_offset() - owner.storage_offset()))
        return None if self.is_routed(gemm.x) else self.key("computed weight")

    def is_routed(self, x: Tensor) -> bool:
        return self.routing.is_routed(x) and not (x.dim() > 2 and x.shape[:2] == self.shape)

    def by_token(self, x: Tensor) -> Tensor | None:
        """x as [batch, seq, ...], if it has one row for each token in their order."""
        if x.dim() > 2 and x.shape[:2] == self.shape:
            return x
        if x.dim() > 1 and len(x) == self.shape[0] * self.shape[1] and not self.routing.is_routed(x):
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


class Recorder(_Pass):
    """The dense forward pass. `copy` lists the GEMM outputs that the layer is known to overwrite."""

    def __init__(self, shape: tuple[int, ...], parameters: dict[int, int], copy: set[Hashable]) -> None:
        super().__init__(shape, parameters, {})
        self.copy = copy

    def attention(self, key: Hashable, qkv: list[Tensor], sinks: Tensor | None, describe: Func) -> Tensor:
        if any((x.shape[0], x.shape[2]) != self.shape for x in qkv):
            raise ReplayError("its attention runs over other rows than its input's")
        attention = describe()
        saved = attention.forward(*qkv, sinks=sinks)
        self.records[key] = Record(tuple(saved), attention)
        return RecordedAttention.apply(*qkv, sinks, attention, saved, None)

    def gemm(self, key: Hashable, gemm: Gemm, compute: Func) -> Tensor:
        out = compute()
        value = out.detach().clone() if key in self.copy else out.detach()
        routed = self.is_routed(gemm.x)
        tensors: tuple[Tensor, ...] = ()
        if routed and (tokens := self.routing.sources(gemm.x)) is not None:
            tensors = value, self.routes(gemm, tokens).clone()
        elif not routed and gemm.offsets is None and (rows := self.by_token(value)) is not None:
            tensors = (rows,)
        self.records[key] = Record(tensors, is_gemm=True, routed=routed)
        return out

    def _record_random(self, key: Hashable, like: Tensor, value: Tensor) -> None:
        if self.by_token(like) is None or (rows := self.by_token(value)) is None:
            raise ReplayError(f"it draws random numbers of shape {list(value.shape)}, not a row for each token")
        self.records[key] = Record((rows,))

    def dropout(self, key: Hashable, x: Tensor, p: float) -> Tensor:
        # Each branch is what F.dropout does on that device, so the same numbers are drawn.
        if x.is_cuda and p < 1:
            out, mask = torch.native_dropout(x, p, True)
        else:
            noise = F.dropout(torch.ones_like(x), p)
            out, mask = x * noise, noise != 0
        self._record_random(key, x, mask)
        return out

    def draw(self, key: Hashable, func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        out = func(*args, **kwargs)
        self._record_random(key, args[0] if args and isinstance(args[0], Tensor) else out, out.detach().clone())
        return out

    def topk(self, key: Hashable, x: Tensor, dim: int, compute: Func) -> Any:
        """A router that is computed again may round otherwise, and must not choose other experts."""
        out = compute()
        rows = self.by_token(out.indices.clone()) if dim in (-1, x.dim() - 1) else None
        self.records[key] = Record(() if rows is None else (rows,))
        return out


class Player(_Pass):
    """The replay, in which the kept rows form one sequence."""

    def __init__(self, rows: Rows, parameters: dict[int, int], records: dict[Hashable, Record]) -> None:
        super().__init__((1, rows.count), parameters, records)
        self.rows, self.unplayed = rows, {key for key, record in records.items() if not record.routed}

    def take(self, key: Hashable) -> Record:
        if key not in self.records:
            raise ReplayError(CHANGED)
        self.unplayed.discard(key)
        return self.records[key]

    def _kept(self, record: Record, shape: tuple[int, ...]) -> Tensor:
        return self.rows.gather(record.tensors[0]).view(shape)

    def attention(self, key: Hashable, qkv: list[Tensor], sinks: Tensor | None, describe: Func) -> Tensor:
        record = self.take(key)
        return RecordedAttention.apply(*qkv, sinks, record.attention, Saved(*record.tensors), self.rows)

    def known_output(self, record: Record, gemm: Gemm) -> Tensor | None:
        if not record.tensors:
            return None
        if record.routed:
            if (tokens := self.routing.sources(gemm.x)) is None:
                return None
            (routes, order), wanted = record.tensors[1].sort(), self.routes(gemm, self.rows.index[tokens])
            found = torch.searchsorted(routes, wanted).clamp(max=len(routes) - 1)
            torch._assert_async((routes[found] == wanted).all(), "a token went to another expert in the replay")
            return record.tensors[0].index_select(0, order[found])
        if self.by_token(gemm.x) is None:
            return None
        shape = (*gemm.x.shape[:-1], len(gemm.weight))
        return record.tensors[0].expand(shape) if record.unread else self._kept(record, shape)

    def gemm(self, key: Hashable, gemm: Gemm, compute: Func) -> Tensor:
        known = self.known_output(self.take(key), gemm)
        if known is None:
            return compute()
        if gemm.offsets is None:
            return RecordedLinear.apply(gemm.x, gemm.weight, gemm.bias, [known])
        with RecordedGroupedMM(known):
            return compute()

    def dropout(self, key: Hashable, x: Tensor, p: float) -> Tensor:
        return torch.ops.aten.native_dropout_backward(
            x, self._kept(self.take(key), x.shape), 1 / (1 - p) if p < 1 else 0
        )

    def draw(self, key: Hashable, func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        with torch.random.fork_rng([self.rows.keep.device] if self.rows.keep.is_cuda else []):
            out = func(*args, **{name: value for name, value in kwargs.items() if name != "generator"})
        with torch.no_grad():
            return out.copy_(self._kept(self.take(key), out.shape))

    def topk(self, key: Hashable, x: Tensor, dim: int, compute: Func) -> Any:
        record = self.take(key)
        if not record.tensors or self.by_token(x) is None:
            return compute()
        indices = self._kept(record, (*x.shape[:-1], -1))
        return torch.return_types.topk((x.gather(-1, indices), indices))
