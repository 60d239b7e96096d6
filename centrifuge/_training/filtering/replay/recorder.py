"""The tape of a module's forward on all rows, which records its costly and its random results."""

import functools
from collections.abc import Callable, Hashable, Set
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import private
from centrifuge._runtime.private import ALL_REDUCE, version_of
from centrifuge._runtime.sharding import is_sharded, local, map_rows, splits_rows
from centrifuge._training.filtering.replay.recorded import RecordedAttention
from centrifuge._training.filtering.replay.tape import Gemm, Record, Records, ReplayError, Scope, Tape
from centrifuge._training.layers.unit import Code
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows


class _Moment(NamedTuple):
    """How things stood when a record was made."""

    versions: list[int]  # of its tensors
    saves: int  # that autograd had asked for
    next_node: int


def _size_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    size = kwargs.get("size", args)
    return tuple(size[0] if size and isinstance(size[0], tuple | list) else size)


class Recorder(Tape):
    """`overwritten` lists the results that the module is known to change later, and gains new ones.

    Triton kernels write without touching a tensor's version. If the tape `compares`, it looks at the values too.
    """

    def __init__(self, shape: tuple[int, ...], scope: Scope, overwritten: set[Hashable], compares: bool) -> None:
        super().__init__(shape, scope, {})
        self.weights = 0  # that each token is multiplied by
        self._overwritten = overwritten
        self._compares = compares
        self._moments: dict[Hashable, _Moment] = {}
        self._originals: dict[Hashable, Tensor] = {}  # of which the records hold copies
        self._saves = 0

    def count_save(self, _: Tensor) -> None:
        """Takes the place of autograd's saving."""
        self._saves += 1

    def _add(self, key: Hashable, record: Record) -> None:
        self.records[key] = record
        self._moments[key] = _Moment([*map(version_of, record.tensors)], self._saves, private.next_node_number())

    def _add_result(self, key: Hashable, value: Tensor | None, *routes: Tensor, routed: bool = False) -> None:
        if value is not None and (self._compares or key in self._overwritten):
            self._originals[key] = value
            value = value.clone()
        self._add(key, Record(() if value is None else (value, *routes), computable=True, routed=routed))

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, kernels: Callable[[], Attention]
    ) -> Tensor:
        for x in (q, k, v):
            if (x.shape[0], x.shape[2]) != self.shape:
                raise ReplayError("its attention runs over other rows than its input's")
            if type(x) is not Tensor and is_sharded(x):
                raise ReplayError("its attention takes DTensors; shard its projections with use_local_output=True")
        attention = kernels()
        saved = attention.forward(q, k, v, sinks)
        self._add(self.key("attention"), Record(tuple(saved), attention=attention))
        if not torch.is_grad_enabled():
            return saved.out
        return RecordedAttention.apply(q, k, v, sinks, attention, saved, None)

    def gemm(self, key: Hashable, gemm: Gemm, compute: Code) -> Tensor:
        out = compute()
        self.weights += gemm.x.numel() * out.shape[-1] // (self.shape[0] * self.shape[1])
        if not self.is_routed(gemm.x):
            rows = self.by_token(out.detach()) if gemm.offsets is None and not _is_low_rank(gemm) else None
            self._add_result(key, None if splits_rows(rows) else rows)
        elif (tokens := self.routing.sources(gemm.x)) is None:
            self._add_result(key, None, routed=True)
        else:
            self._add_result(key, out.detach(), self.routes(gemm, tokens).clone(), tokens.clone(), routed=True)
        return out

    def collective(self, key: Hashable, name: str, args: tuple[Any, ...], compute: Code) -> Tensor:
        out = private.wait_for(compute())
        self._add_result(key, self.by_token(out.detach()) if name == ALL_REDUCE else None)
        return out

    def _record_random(self, key: Hashable, like: Tensor, value: Tensor) -> None:
        if self.by_token(like) is None or (rows := self.by_token(value)) is None:
            raise ReplayError(f"it draws random numbers of shape {list(value.shape)}, not a row for each token")
        self._add(key, Record((rows,)))

    def dropout(self, key: Hashable, x: Tensor, p: float) -> Tensor:
        # Each branch is what F.dropout does on that device, so the same numbers are drawn.
        if x.is_cuda and p < 1:
            out, mask = torch.native_dropout(x, p, True)
        else:
            noise = F.dropout(torch.ones_like(x), p)
            out = x * noise
            mask = noise != 0
        self._record_random(key, x, mask)
        return out

    def draw(self, key: Hashable, func: Code, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        out = func(*args, **kwargs)
        if func in (torch.rand, torch.randn) and _size_of(args, kwargs) in ((), (1,)):
            self._add(key, Record((out.clone(),), whole=True))
        else:
            self._record_random(key, args[0] if args and isinstance(args[0], Tensor) else out, out.detach().clone())
        return out

    def topk(self, key: Hashable, x: Tensor, dim: int, compute: Code) -> Any:
        """A router that is computed again may round otherwise, and must not choose other experts."""
        out = compute()
        rows = self.by_token(out.indices.clone()) if dim in (-1, x.dim() - 1) else None
        self._add(key, Record(() if rows is None else (rows,)))
        return out

    def settle_overwrites(self) -> None:
        """After the forward, finds the results that it has changed since they were recorded."""
        for key, record in self.records.items():
            if (original := self._originals.pop(key, None)) is not None:
                if key in self._overwritten or not torch.equal(local(original), local(record.tensors[0])):
                    self._overwritten.add(key)
                else:
                    self.records[key] = record._replace(tensors=(original, *record.tensors[1:]))
            elif self._moments[key].versions != [*map(version_of, record.tensors)]:
                if not record.computable:
                    raise ReplayError("it changes the inputs or the output of its attention in place")
                self.records[key] = record._replace(tensors=())  # computed again this once, and copied from now on
                self._overwritten.add(key)

    def forget_results(self) -> None:
        """Leaves all that can be computed again to the replay."""
        for key, record in self.records.items():
            if record.computable:
                self.records[key] = record._replace(tensors=())

    def unread(self, last_foreign: int) -> Set[Hashable]:
        """The results after which nothing was saved for the backward, as the MLP's last product is.

        `last_foreign` numbers the last node of another library, which may hold on to values without saving them.
        """
        return {key for key, at in self._moments.items() if at.saves == self._saves and at.next_node > last_foreign}

    def trimmed(self, unread: Set[Hashable], recomputes: bool, ahead: Rows | None) -> Records:
        """What to save. `ahead` is the kept rows, if they are known."""
        records = {}
        for key, record in self.records.items():
            if key in unread and record.computable and not record.routed and key not in self._overwritten:
                record = record._replace(tensors=tuple(map(_zero_row_like, record.tensors)), unread=True)
            elif (recomputes or ahead) and (record.attention or record.computable):
                kept = _kept_part(record, ahead) if ahead and record.tensors and not recomputes else ()
                keys_and_values = record.tensors[1:3] if record.attention else ()
                record = record._replace(tensors=keys_and_values, kept=kept)
            records[key] = record
        return records


def _zero_row_like(x: Tensor) -> Tensor:
    return map_rows(x, 2, lambda part: _zero_row(part.shape[2:], part.dtype, part.device))


@functools.lru_cache(maxsize=64)
def _zero_row(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(1, 1, *shape, dtype=dtype, device=device)


def _is_low_rank(gemm: Gemm) -> bool:
    """Whether a GEMM is like LoRA's second: its result is large, and costs little to compute again."""
    width, rank = gemm.weight.shape[:2]
    return not gemm.quantized and rank <= min(128, width // 8)


def _kept_part(record: Record, rows: Rows) -> tuple[Tensor, ...]:
    if record.attention:
        q, _, _, out, lse = Saved(*record.tensors).on(rows)
        return q, out, lse
    if record.routed:
        index = rows.keep.flatten()[record.tensors[2]].nonzero()[:, 0]
        return tuple(x.index_select(0, index) for x in record.tensors)
    return (rows.gather(record.tensors[0]),)
