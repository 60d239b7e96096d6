"""`patch`, for transformers' models and for plain ones.

In reading order: `patch`; the `state` that it leaves, as a `causal_lm` or a `plain` one; the `wrappers` of layers and
head; their `compacting`, `attention` and `masks`; the `deferred` logits. The rest fits in trainers, adapters and
parallelism.
"""
