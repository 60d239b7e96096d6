"""Training that computes each row that matters once. docs/architecture.md follows one step through these files.

Imports point down this list:
- `patch`, `callback`, `loop`, `checking`: the public names.
- `trainers`: what a patched model does to its `Trainer`.
- `model`: what `patch` puts on a model. Its `runner` takes each pass through the three stages below.
- `cuts`: the strategy for hybrids and images. It shares prefixes through the model's own cache.
- `prefixes` and `filtering`: each wraps a strategy. The first is exact, and the second approximate.
- `strategies`: the third stage, which runs the pass.
- `choose`: the second, which picks a strategy.
- `probe`: the first, which finds what the layers allow.
- `layers`, `step`, `packing`, `ops`: what those are built from.
"""
