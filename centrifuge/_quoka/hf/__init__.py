"""QuoKA in transformers: the `patch`, and what it does in each `call`."""
