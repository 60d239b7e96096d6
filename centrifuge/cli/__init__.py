"""Private: the `centrifuge` command."""
