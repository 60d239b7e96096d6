"""`centrifuge bench`."""
