"""`centrifuge run`."""
