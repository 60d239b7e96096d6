"""One module for each framework, which its own configuration names. docs/train.md has the lines to copy."""
