"""Which rows carry gradient, and a backward on those alone. An exact step runs none of this, but for `idle`.

Which rows:
- `step`: a filtered step has a `choice` of the rows that are `kept`, by the `rules`, and an `audit` of its gradients.
- `loss` makes the choice as the loss is computed. `received` scores a prompt's rows, and `graph` finds a step again.

The backward:
- `strategy` wraps the pass's strategy, and hands each packed call to `replay`.
- A layer that runs `on_batch` gets a gate at each end, from `gates`. `head` is for what follows the layers.
- `idle` says when an exact step borrows this backward, to skip the rows that get no gradient.
- `size` warns of a step that is too small to gain.
"""
