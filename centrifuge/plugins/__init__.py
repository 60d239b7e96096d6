"""One module for each framework, which its own configuration names. docs/frameworks.md has the lines to copy."""
