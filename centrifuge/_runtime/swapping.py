"""Changes an entry of a dict, or an attribute through `vars`, for the length of a block."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def swapped(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    missing = object()
    before, table[name] = table.get(name, missing), value
    try:
        yield
    finally:
        if before is missing:
            del table[name]
        else:
            table[name] = before


def all_swapped(changes: Iterable[tuple[dict[str, Any], str, Any]]) -> ExitStack:
    """From this call on."""
    stack = ExitStack()
    for change in changes:
        stack.enter_context(swapped(*change))
    return stack
