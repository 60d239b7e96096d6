from collections.abc import Iterator
from contextlib import contextmanager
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
