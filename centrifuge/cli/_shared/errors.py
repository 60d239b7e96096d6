class UsageError(Exception):
    """Bad input, which is reported without a traceback."""
