"""The tape of a replay, in which the kept rows form one sequence and recorded ops compute nothing."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.private import ALL_REDUCE
from centrifuge._runtime.sharding import map_rows
from centrifuge._training.filtering.replay.recorded import RecordedAttention, RecordedGroupedMM, RecordedLinear
from centrifuge._training.filtering.replay.tape import BOF4, CHANGED, Gemm, Record, Records, ReplayError, Scope, Tape
from centrifuge._training.layers.unit import Code
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows


def _routed_rows(values: Tensor, routes: Tensor, wanted: Tensor) -> Tensor:
    routes, order = routes.sort()
    found = torch.searchsorted(routes, wanted).clamp(max=len(routes) - 1)
    private.assert_async((routes[found] == wanted).all(), "a token went to another expert in the replay of the layer")
    return values.index_select(0, order[found])


class Player(Tape):
    def __init__(self, rows: Rows, scope: Scope, records: Records) -> None:
        super().__init__((1, rows.count), scope, records)
        self.rows = rows
        self.unplayed = {key for key, record in records.items() if not record.computable}

    def take(self, key: Hashable) -> Record:
        if key not in self.records:
            raise ReplayError(CHANGED)
        self.unplayed.discard(key)
        return self.records[key]

    def _kept(self, record: Record, shape: tuple[int, ...]) -> Tensor:
        if record.unread:
            leading = tuple(shape[:-1])
            return map_rows(record.tensors[0], record.tensors[0].dim() - 1, lambda x: x.flatten().expand(*leading, -1))
        # A copy either way, as the layer or its backward may write to it, and the graph may be retained.
        return (record.kept[0].clone() if record.kept else self.rows.gather(record.tensors[0])).view(shape)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, kernels: Callable[[], Attention]
    ) -> Tensor:
        record = self.take(self.key("attention"))
        assert record.attention is not None
        if len(record.tensors) == len(Saved._fields):
            saved = Saved(*record.tensors).on(self.rows)
        elif record.kept:
            queries, out, lse = record.kept
            saved = Saved(queries, record.tensors[0], record.tensors[1], out, lse)
        else:
            keys, values = record.tensors
            saved = record.attention.forward_on(self.rows, q[0].transpose(0, 1), keys, values, sinks)
        return RecordedAttention.apply(q, k, v, sinks, record.attention, saved, self.rows)

    def known_output(self, record: Record, gemm: Gemm) -> Tensor | None:
        if not (tensors := record.kept or record.tensors):
            return None
        if record.routed:
            if (tokens := self.routing.sources(gemm.x)) is None:
                return None
            return _routed_rows(tensors[0], tensors[1], self.routes(gemm, self.rows.index[tokens]))
        return None if self.by_token(gemm.x) is None else self._kept(record, (*gemm.x.shape[:-1], len(gemm.weight)))

    def collective(self, key: Hashable, name: str, args: tuple[Any, ...], compute: Code) -> Tensor:
        record = self.take(key)
        x = args[0]
        if record.unread:
            return x.new_zeros(x.shape if name == ALL_REDUCE else (args[1] * len(x), *x.shape[1:]))
        return self._kept(record, x.shape) if record.kept or record.tensors else compute()

    def gemm(self, key: Hashable, gemm: Gemm, compute: Code) -> Tensor:
        record = self.records.get(key)  # there is none where the forward ran compiled
        known = record and self.known_output(record, gemm)
        if known is None:
            return compute()
        if gemm.quantized:
            return BOF4.replay(known, *gemm.quantized)
        if gemm.offsets is None:
            return RecordedLinear.apply(gemm.x, gemm.weight, gemm.bias, [known])
        with RecordedGroupedMM(known):
            return compute()

    def dropout(self, key: Hashable, x: Tensor, p: float) -> Tensor:
        return torch.ops.aten.native_dropout_backward(
            x, self._kept(self.take(key), x.shape), 1 / (1 - p) if p < 1 else 0
        )

    def draw(self, key: Hashable, func: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        random_state = RandomState.of(self.rows.keep.device)
        out = func(*args, **{name: value for name, value in kwargs.items() if name != "generator"})
        random_state.restore()
        if (record := self.take(key)).whole and out.numel() > 1:
            raise ReplayError(CHANGED)
        with torch.no_grad():
            return out.copy_(record.tensors[0].view(out.shape) if record.whole else self._kept(record, out.shape))

    def topk(self, key: Hashable, x: Tensor, dim: int, compute: Code) -> Any:
        record = self.take(key)
        if not record.tensors or self.by_token(x) is None:
            return compute()
        indices = self._kept(record, (*x.shape[:-1], -1))
        return torch.return_types.topk((x.gather(-1, indices), indices))
