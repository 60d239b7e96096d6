"""Shares prefixes through the model's own generation cache. Nothing here is approximate.

This is for a model whose layers cannot take packed rows, such as a hybrid, and for a batch with images. The batch is
cut where its sequences part. Each piece is a *segment*: one call of the backbone, which goes on from the cache that its
parent has left. Gradient flows back through that cache.

Before a pass:
- `cutter` says whether it can be cut, and whether that pays, in an `offer`. Read it first. It asks for `obstacles`.
- `sequences` and `inputs` read the batch. `schedule` picks the segments, by their `costs`.
- `planning` picks the prefixes that are held from one micro-batch to the next. `nodes` finds those in a batch.
- `proof` tries the model's cache on a `trial` batch, and `wiring` checks the gradient through each state in it.
- `ranks` lets those that share a model's weights agree on their calls.

In a pass:
- `strategy` runs the segments, and `outputs` puts their results together.
- `calls` makes one call, with checkpoints that keep the cache.
- `held` is a prefix between two micro-batches. `gradients` keeps a pass of several calls within one pass's memory.
"""
