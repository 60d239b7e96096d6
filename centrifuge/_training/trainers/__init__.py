"""What a patched model does to the `Trainer` that it finds itself under.

In reading order: the `steps` that it plans, and the `safety` of each saving in them; GRPO's `groups` and its
`on_policy` ratio and `idle_rows`; `verifying`, with its `sketches` of the gradient; and the `record` of a run. The trainer's `others`
are its reference, teachers and reward models, and `precomputing` is a reference pass before the run.
"""
