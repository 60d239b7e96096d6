"""The token-filtered backward. In reading order: `ops`, `selection`, `replay`, `hf`. Only `hf` knows transformers."""
