"""Finds out what a model's layers allow, in a pass of its own that builds no graph and leaves no trace.

- `facts`: the result.
- `schedule`: when a model is probed. Most passes only look the facts up.
- `probe_pass`: the pass itself, which tries each layer as the model calls it.
- `trials`: calls one module on a sample of the batch's rows.
- `row_checks`: whether a module treats each row alone. `causality` is for one that does not.
- `order`: whether its rows stay in the tokens' order.
- `shifts`: whether left padding may be counted out of the positions.
- `conditions`: what is switched off, and what is watched, during each trial call.
"""
