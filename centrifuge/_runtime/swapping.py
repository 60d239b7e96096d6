"""Changes an entry of a dict or an attribute for the length of a block, or a library's function for good."""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_MISSING, _lock = object(), threading.Lock()
_values: dict[tuple[int, str], dict[object, Any]] = {}  # the first value, then those of the blocks that are open


@contextmanager
def swapped(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Blocks in several threads may end in any order."""
    key, block = (id(table), name), object()
    with _lock:
        values = _values.setdefault(key, {None: table.get(name, _MISSING)})
        table[name] = values[block] = value
    try:
        yield
    finally:
        with _lock:
            del values[block]
            table[name] = next(reversed(values.values()))
            if len(values) == 1 and _values.pop(key)[None] is _MISSING:
                del table[name]


def all_swapped(changes: Iterable[tuple[dict[str, Any], str, Any]]) -> ExitStack:
    """Makes all these changes now. Closing the result undoes them."""
    stack = ExitStack()
    for change in changes:
        stack.enter_context(swapped(*change))
    return stack


def redirect(function: Any, to: Callable[..., Any]) -> None:
    """Calls of this function go to `to(stock, ...)`, also under the names by which it has been imported already."""
    function = inspect.unwrap(function)
    stock = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    stock.__kwdefaults__, stock.__annotations__ = function.__kwdefaults__, function.__annotations__

    def call(*args: Any, _redirected: Any, **kwargs: Any) -> Any:
        return _redirected(*args, **kwargs)

    function.__code__, function.__defaults__, function.__wrapped__ = call.__code__, None, stock
    function.__kwdefaults__ = {"_redirected": functools.partial(to, stock)}
