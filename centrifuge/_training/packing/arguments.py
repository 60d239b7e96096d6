"""Where a layer's arguments and results have an entry for each token."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from centrifuge._runtime.private import pytree, version_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a call: `(args, kwargs)`
_CONTAINERS = tuple, list, dict


class NotRowWise(Exception):
    """Why a module gives other results on other rows than the batch's."""


class NeedsParts(Exception):
    """Why a module that mixes no tokens must see the batch all the same. The modules in it need not."""


class Unsupported(NotImplementedError):
    """Why a pass can only be the stock model's."""


def cannot_replay(name: str, cause: object) -> NotImplementedError:
    """What a filtered pass raises for a module."""
    return NotImplementedError(
        f"Centrifuge cannot run the backward of {name} on the kept tokens alone: {cause}. Patch with drop=0, or call "
        "centrifuge.unpatch(model)."
    )


def cannot_slice(name: str, cause: object) -> NotImplementedError:
    """What a pass under sequence parallelism raises."""
    return NotImplementedError(
        f"Centrifuge cannot split the tokens of {name} over ranks, as {cause}. Leave out sequence_parallel."
    )


def tensors_in(tree: Any) -> list[Tensor]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return [x for x in leaves if isinstance(x, Tensor)]


def first_tensor(arguments: Arguments) -> Tensor:
    """Of a layer's arguments, that is its hidden states."""
    args = arguments[0]
    return args[0] if args and isinstance(args[0], Tensor) else tensors_in(arguments)[0]


def flatten(tree: Any, leaves: list[Any]) -> Callable[[Iterator[Any]], Any]:
    """Adds the tree's leaves to `leaves`, and returns what builds such a tree from others.

    A step does this at every layer, where PyTorch's own way would take five times as long.
    """
    kind = type(tree)
    if kind is dict:
        values = flatten([*tree.values()], leaves)
        return functools.partial(_as_dict, [*tree], values)
    if kind is tuple or kind is list:
        parts: list[Callable[[Iterator[Any]], Any]] = []
        for x in tree:
            if isinstance(x, _CONTAINERS):
                parts.append(flatten(x, leaves))
            else:
                leaves.append(x)
                parts.append(next)
        return lambda others: kind([part(others) for part in parts])
    if isinstance(tree, (tuple, dict)):  # a named tuple, say
        found, structure = pytree.tree_flatten(tree)
        leaves += found
        return lambda others: structure.unflatten([next(others) for _ in range(structure.num_leaves)])
    leaves.append(tree)
    return next


def _as_dict(names: list[Any], values: Callable[[Iterator[Any]], Any], others: Iterator[Any]) -> dict[Any, Any]:
    return dict(zip(names, values(others), strict=True))


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A container in which nothing changes stays the same object, as a layer may write to it."""
    kind = type(tree)
    if kind not in (tuple, list, dict):
        is_other = isinstance(tree, tuple | dict) and any(function(x) is not x for x in pytree.tree_leaves(tree))
        return pytree.tree_map(function, tree) if is_other else function(tree)
    before = list(tree.values() if kind is dict else tree)
    after = [mapped(x, function) for x in before]
    if all(map(operator.is_, before, after)):
        return tree
    return dict(zip(tree, after, strict=True)) if kind is dict else kind(after)


def writes_to(code: Callable[..., Any], args: Any, kwargs: Any) -> tuple[bool, Any]:
    """Makes the call. Returns whether it changed a container among its arguments, and its result."""
    before = pytree.tree_leaves((args, kwargs))
    result = code(*args, **kwargs)
    after = pytree.tree_leaves((args, kwargs))
    return [*map(id, before)] != [*map(id, after)], result


def token_axis(x: Tensor, batch: int, seq: int) -> int | None:
    """Position tables come in three layouts."""
    shape = x.shape
    if len(shape) > 1 and shape[1] == seq and shape[0] in (1, batch):
        return 1
    if x.requires_grad:
        return None
    if shape[:1] == (seq,):
        return 0
    return 2 if len(shape) == 4 and shape[2] == seq and shape[0] in (1, batch) else None


def by_token(x: Tensor, axis: int | None) -> Tensor:
    """The tensor as [batch or 1, seq, ...]."""
    if axis == 0:
        return x[None]
    return x.transpose(1, 2) if axis == 2 else x


def as_given(x: Tensor, axis: int | None) -> Tensor:
    """Inverse of `by_token`."""
    if axis == 0:
        return x[0]
    return x.transpose(1, 2) if axis == 2 else x


def rows_first(x: Tensor, axis: int) -> Tensor:
    """`axis` is that of the batch, which the sequence's follows."""
    return x.movedim((axis, axis + 1), (0, 1)) if axis else x


def output_rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[:2] == shape and x.dim() > 2:
        return x
    if x.dim() > 1 and len(x) == shape[0] * shape[1]:
        return x.unflatten(0, shape)
    raise NotRowWise(f"it returns a tensor of shape {list(x.shape)}, which has no row for each token")


def fingerprint(x: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors only while they hold the same values. Wrappers pass views on."""
    holder = x.untyped_storage() if type(x) is Tensor else x
    return (id(holder), weakref.ref(holder)), version_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def walk(roots: list[Any], stop: Callable[[Any], bool]) -> Iterator[Any]:
    """Each autograd node behind `roots` once, going no further than those where `stop` holds."""
    pending = list(roots)
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            if not stop(node):
                pending.extend(parent for parent, _ in node.next_functions)
