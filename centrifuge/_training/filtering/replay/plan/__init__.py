"""Private: a layer's backward as a straight list of launches, learnt once from its replay.

In reading order: `script` says when two calls are alike, `program` is the list, and `trace` takes it down. `fuse`
joins its small ops into a `kernel` by their `formulas`, which runs `on_triton` or `on_cpu`. `plan` runs the
list, and `cache` builds, checks and keeps it.
"""
