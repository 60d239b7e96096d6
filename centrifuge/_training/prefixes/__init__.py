"""Shares prefixes across the micro-batches of one optimizer step. Nothing here is approximate.

The first micro-batch that needs a prefix computes it with no graph, into a cache. It and later ones attend to the
cached keys and values, and add up the gradient that they leave on them. The last one computes the prefix under
autograd, and its backward pays that gradient.

In reading order: the `tokens` of the micro-batches, and the `plan` made of them; the `cache`, the `split` of one
pass's rows, and its `attention` and `dropout`; the `accumulation` that goes through the plan, and watches the
`gradients`. `grouping` orders and deals out micro-batches, and the `sampler` orders a data set.
"""
