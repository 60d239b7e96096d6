"""What `patch` puts on a model, from transformers or plain.

- `new_patch`: picks the kind of patch for a model.
- `state`: the patch itself, which makes a `Step` for each pass. `runner` takes the pass through its stages.
- `backbone`: for a transformers model, with a `causal_lm` or a `classifier` around it, or as a bare `decoder`.
  The last two are `headless`. `plain` is for any other model.
- `caching`: passes that return a cache. `returned_cache` tries whether that is stock's. `prefill` is for equal prompts.
  `growing_cache` is for the tokens that a trainer samples after them.
- `head`, `deferred`, `trl_head`: the head on the packed rows, and logits that wait for the loss. `head` also has
  `Latest`, through which the backbone hands its pass to the head and the loss.
- `token_rows`: the head's rows for a caller that works out each token's log-probability itself.
- `agreement`: under sequence parallelism, that all ranks run the same pass.
- `recomputation`, `scoring`: the check for faulty hardware, and a reference's losses.
- `order`: what a model carries from one pass to the next. `peft`: what it must be told under PEFT.
"""
