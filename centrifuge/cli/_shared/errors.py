"""What a command tells its user beside its result."""

import sys

_noted: set[object] = set()


class UsageError(Exception):
    """Bad input, which is reported without a traceback."""


def note(message: str) -> None:
    print(f"Note: {message}", file=sys.stderr)


def note_once(topic: object, message: str) -> None:
    """For what may hold of many records, or of a file that is read twice."""
    if topic not in _noted:
        _noted.add(topic)
        note(message)
