"""What a command tells its user beside its result."""

import sys


class UsageError(Exception):
    """Bad input, which is reported without a traceback."""


def note(message: str) -> None:
    print(f"Note: {message}", file=sys.stderr)
