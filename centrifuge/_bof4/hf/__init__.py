"""BOF4 in transformers: the `config`, `quantize` for a model in memory, and `loading` for one on disk."""
