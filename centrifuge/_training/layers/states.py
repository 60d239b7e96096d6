"""The tensors in a transformers `Cache`, whatever its class: keys and values, recurrent states, counters."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from centrifuge._runtime.private import version_of

Path = tuple[Any, ...]  # the attributes, keys and indices that lead to a tensor
_SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))
_NO_STATE = type, nn.Module, PreTrainedConfig
_NEVER_OVERWRITTEN = "keys", "values"  # they grow into new tensors, and are too large to copy for nothing


class Overwritten(RuntimeError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"the model overwrites {name_of(path)} in its cache, which the backward still needs")


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _copied(x: Any, path: Path, function: Callable[[Path, Tensor], Tensor]) -> Any:
    if type(x) in _SCALARS:
        return x
    if isinstance(x, Tensor):
        return function(path, x)
    if isinstance(x, dict):
        new = copy.copy(x)
        for key, item in x.items():
            new[key] = _copied(item, (*path, key), function)
        return new
    if type(x) in (list, tuple):
        return type(x)(_copied(item, (*path, i), function) for i, item in enumerate(x))
    if hasattr(x, "__dict__") and not callable(x) and not isinstance(x, _NO_STATE):
        new = object.__new__(type(x))
        vars(new).update(_copied(vars(x), path, function))
        return new
    return x


def copied(cache: Cache, function: Callable[[Path, Tensor], Tensor] = lambda _, x: x) -> Cache:
    """A cache that shares no container with this one. `function` gives each of its tensors."""
    return _copied(cache, (), function)


def tensors(cache: Cache) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    copied(cache, found.setdefault)
    return found


def with_tensors(cache: Cache, others: dict[Path, Tensor]) -> Cache:
    return copied(cache, lambda path, _: others[path])


def with_rows(cache: Cache, rows: list[int], count: int) -> Cache:
    """A copy that has these of the cache's `count` rows."""
    cache = copied(cache)
    if rows != list(range(count)):
        cache.reorder_cache(torch.tensor(rows))
    return cache


class Snapshot:
    """A cache as it was before one layer's call, for running that layer again."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.overwritten: set[Path] = set()  # by the layer

    def for_second_run(self) -> tuple[Cache, list[Tensor]]:
        """A cache for the layer to change, and the tensors in it that the layer will overwrite."""
        clones = []

        def state(path: Path, x: Tensor) -> Tensor:
            if path not in self.overwritten:
                return x
            clones.append(x.clone())
            return clones[-1]

        return copied(self.cache, state), clones


class WorkingCache:
    """The cache of one call. A model overwrites some states in place, so it gets clones, and the originals stay."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._originals = tensors(cache)
        self._clones = {path: x.clone() for path, x in self._originals.items() if path[-1] not in _NEVER_OVERWRITTEN}
        self._given = self._originals | self._clones
        self._must_stay = {id(x): (path, x, version_of(x)) for path, x in self._originals.items()}
        vars(cache).update(vars(with_tensors(cache, self._given)))

    def clones(self) -> list[Tensor]:
        return list(self._clones.values())

    def _as_it_is(self, path: Path, x: Tensor) -> Tensor:
        if x is self._given.get(path) and not (path in self._clones and version_of(x)):
            return self._originals[path]
        if x.is_floating_point():  # an earlier layer's new state, of which a later one needs at most the shape
            return torch.empty_like(x, device="meta")
        self._must_stay.setdefault(id(x), (path, x, version_of(x)))
        return x

    def snapshot(self) -> Snapshot:
        return Snapshot(copied(self.cache, self._as_it_is))

    def overwritten(self) -> set[Path]:
        """So far in this call."""
        return {path for path, x in self._clones.items() if version_of(x)}

    def check(self) -> None:
        """Raises if anything that the parent's cache or a snapshot holds has changed."""
        for path, x, version in self._must_stay.values():
            if version_of(x) != version:
                raise Overwritten(path)
