"""A cache of what is worked out from an index tensor, which all layers of a step share."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")
_cache = WeakIdKeyDictionary()


def derived(index: Tensor, key: Hashable, make: Callable[[], T]) -> T:
    """`index` must own its memory and never change. The entry goes with that memory, as compiled code passes views."""
    entries = _cache.setdefault(index.untyped_storage(), {})
    if key not in entries:
        entries[key] = make()
    return entries[key]
