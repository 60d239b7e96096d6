"""`centrifuge serve`."""
