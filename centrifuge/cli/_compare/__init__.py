"""`centrifuge compare`."""
