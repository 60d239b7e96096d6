"""What `patch` puts on a model, from transformers or plain.

In reading order: the `state` that it leaves, on a `backbone` with a `causal_lm` or `classifier` around it, or on a
`plain` model; the `units` that it packs, and the pass that is `running` them, with its `attention`; `replaying`, which
only filtering needs; the `head`, and its `deferred` logits. `stacks` knows adapters and parallelism,
`noise` the dropout, and `order` what a model carries from one pass to the next.
"""
