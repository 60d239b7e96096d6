"""Records the state that objects hold, so that a trial call can be undone, and can tell what it changed."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.sharding import is_sharded, local

ABSENT: Any = object()
_CONTAINERS = dict, list, set, deque
_DATA = bool, int, float, str, type(None), tuple, Tensor, *_CONTAINERS
_DEPTH = 3  # of containers within each other
_LONGEST = 4096  # the items of a longer container, such as a data set, are not looked into
_LARGEST = 2**20  # elements. A larger tensor is a weight or a table, and no running statistic
_LARGEST_FROZEN = 2**14  # likewise for a parameter


class Assignment(NamedTuple):
    """An attribute or an item that has another value than it had. Either may be `ABSENT`."""

    old: Any
    new: Any


def _contents(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _is_same(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return old.keys() == new.keys() and all(map(operator.is_, old.values(), new.values()))


def _is_state(x: object) -> bool:
    """FSDP1 sets a module's weights as attributes, and frees their memory between its calls."""
    return (x is ABSENT or isinstance(x, _DATA)) and not private.is_flattened(x)


class Rollback:
    """The owners' numbers, flags, containers and small tensors, with a module's buffers and frozen parameters.

    Other objects, such as a wrapper that is put on a module later, are left alone. Without `in_place`, so are writes
    into a tensor.
    """

    def __init__(self, owners: Iterable[object], in_place: bool = True) -> None:
        self._in_place = in_place
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._containers: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._tensors: dict[int, tuple[Tensor, int, Tensor]] = {}
        for owner in owners:
            if not isinstance(owner, private.fsdp1()):
                self._add_owner(owner)

    def _add_owner(self, owner: object) -> None:
        table = vars(owner)
        self._attributes.append((table, dict(table)))
        structure: tuple[object, ...] = ()
        if isinstance(owner, nn.Module):
            structure = private.parameters_of(owner), private.children_of(owner)
            for p in private.parameters_of(owner).values():
                if p is not None and not p.requires_grad and p.is_floating_point() and p.numel() <= _LARGEST_FROZEN:
                    self._add_tensor(p)
        for name, x in table.items():
            if name != private.ZERO_GATHERS and not any(x is each for each in structure):
                self._add(x, _DEPTH)

    def _add(self, x: object, depth: int) -> None:
        if isinstance(x, Tensor):
            self._add_tensor(x)
        elif depth and isinstance(x, _CONTAINERS) and id(x) not in self._containers:
            contents = _contents(x)
            self._containers[id(x)] = x, contents
            if len(contents) <= _LONGEST:
                for item in contents.values():
                    self._add(item, depth - 1)

    def _add_tensor(self, x: Tensor) -> None:
        is_plain = type(x) in (Tensor, nn.Parameter) or is_sharded(x)
        if not self._in_place or not is_plain or x.requires_grad or x.is_meta or x.layout != torch.strided:
            return
        if x.numel() <= _LARGEST and not x.is_inference() and not private.is_flattened(x):
            self._tensors[id(x)] = x, private.version_of(x), local(x).clone()

    def _changed_attributes(self) -> Iterator[tuple[dict[str, Any], str, Assignment]]:
        for table, before in self._attributes:
            if _is_same(before, table):
                continue
            for name in before | table:
                old, new = before.get(name, ABSENT), table.get(name, ABSENT)
                if old is not new and _is_state(old) and _is_state(new) and name != private.ZERO_GATHERS:
                    yield table, name, Assignment(old, new)

    def _overwritten(self) -> Iterator[tuple[Tensor, Tensor]]:
        for x, _, old in self._tensors.values():
            new = local(x).detach()
            is_comparable = (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
            if is_comparable and not (torch.equal(new, old) or (new.isnan() & old.isnan()).any()):
                yield new, old

    def has_written(self) -> bool:
        """Whether a tensor has been written to in place, even with the values that it had."""
        has_new_version = any(
            private.version_of(x) != version
            for x, version, _ in self._tensors.values()
            if not isinstance(x, nn.Parameter)  # a parametrization that comes and goes gives it a new one
        )
        return has_new_version or any(True for _ in self._overwritten())

    def assignments(self) -> list[Assignment]:
        found = [assignment for _, _, assignment in self._changed_attributes()]
        for container, before in self._containers.values():
            after = _contents(container)
            pairs = (Assignment(before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after)
            found += (pair for pair in pairs if pair.old is not pair.new and _is_state(pair.new))
        return found

    def restore(self) -> None:
        for new, old in self._overwritten():
            new.data.copy_(old)
        for table, name, (old, _) in list(self._changed_attributes()):
            if old is ABSENT:
                del table[name]
            else:
                table[name] = old
        for container, before in self._containers.values():
            if _is_same(before, _contents(container)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, item in before.items():
                    container[key] = item
            elif isinstance(container, set):
                container.update(before.values())
            else:
                container.extend(before.values())

    def __enter__(self) -> "Rollback":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
