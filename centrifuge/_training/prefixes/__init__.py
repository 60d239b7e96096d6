"""Shares prefixes across the micro-batches of one optimizer step. Nothing here is approximate.

The first micro-batch that needs a prefix computes it with no graph, into a cache. It and later ones attend to the
cached keys and values, and add up the gradient that they leave on them: the pending gradient. The last one computes the
prefix under autograd, and its backward flushes the pending gradient into the weights.

Before the step:
- `tokens` reads the micro-batches, with their `media`, and `finder` says how their documents begin alike.
- `plan` makes a tree of the shared prefixes. `planning` does so for a whole step, and `rotary` sets some batches apart.
- `grouping` and `ranks` order and deal out micro-batches, and the `sampler` orders a data set.

From one micro-batch to the next:
- `accumulation` goes through the plan, and watches the `gradients`.
- `sharing` finds the `cache` for each pass of one model.

In a pass:
- `strategy` wraps the pass's strategy. It makes a `split` of the rows, and brings its own `attention` and `dropout`.
- `filling` computes the rows that are new to the cache, as a `stream`. The `shortcut` spares a flush one forward.
"""
