"""A cache of what is worked out from an index tensor, which all layers of a step share."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
_cache: dict[int, dict[Hashable, Any]] = {}  # by the id of the memory. A weak dictionary takes ten times as long


def derived(index: Tensor, key: Hashable, make: Callable[[], T]) -> T:
    """`index` must own its memory and never change. The entry goes with that memory, as compiled code passes views."""
    memory = index.untyped_storage()
    entries = _cache.get(id(memory))
    if entries is None:
        entries = _cache[id(memory)] = {}
        weakref.finalize(memory, _cache.pop, id(memory))
    if key not in entries:
        entries[key] = make()
    return entries[key]
