"""The checks of private names, by those names."""

CHECKS = {}


def checks(names):
    return lambda check: CHECKS.update(dict.fromkeys(names.split(), check))
