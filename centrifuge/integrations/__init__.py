"""Private: all that knows transformers."""
