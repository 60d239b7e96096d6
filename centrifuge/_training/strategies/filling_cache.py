"""Wraps a strategy, so that its pass leaves the KV cache that the stock model would have left."""

from typing import Any

from torch import Tensor
from transformers import Cache

from centrifuge._training.packing.rows import Packing
from centrifuge._training.strategies.context import Call
from centrifuge._training.strategies.packed_calls import PackedCall
from centrifuge._training.strategies.strategy import Prepared, Wrapping


class _PackedCache:
    """Stands in for an empty cache in a layer on packed rows. The cache gets each row's keys and values."""

    def __init__(self, cache: Cache, packing: Packing) -> None:
        self._cache = cache
        self._packing = packing

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Each is [1, heads, packed, dim]."""
        on_batch = (self._packing.expand(x.transpose(1, 2)).transpose(1, 2) for x in (keys, values))
        self._cache.update(*on_batch, *args, **kwargs)
        return keys, values


class FillingCache(Wrapping):
    def prepare(self, call: Call) -> Prepared | None:
        prepared = self.inner.prepare(call)
        if not isinstance(prepared, PackedCall):
            return prepared
        arguments = prepared.arguments
        leaves = [_PackedCache(x, arguments.packing) if isinstance(x, Cache) else x for x in arguments.leaves]
        return prepared._replace(arguments=arguments._replace(leaves=leaves))
