"""What a patched model does to the `Trainer` that it finds itself under.

In reading order:
- `steps`: plans each optimizer step. `safety` says which savings in it leave the update as it is.
- `groups`, `on_policy`, `idle_rows`: GRPO's completions of one prompt, its ratio, and those with no advantage.
- `others`: the trainer's reference, teachers and reward models. `precomputing` is a reference pass before the run.
- `verifying`, with its `sketches` of the gradient; and the `record` of a run.
"""
