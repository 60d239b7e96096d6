"""Private: a layer's backward as a straight list of launches, learnt once from its replay.

In reading order: `_script` says when two calls are alike, `_program` is the list, and `_trace` takes it down. `_fuse`
joins its small ops into a `_kernel` by their `_formulas`, which runs `_on_triton` or `_on_cpu`. `_plan` runs the
list, and `_lessons` learns and checks it.
"""
