"""Makes each layer one autograd node, whose backward runs on the kept rows.

In reading order: the `tape`, which the `recorder` writes and the `player` reads; a layer's `call`; the `guard`; the
`segment` that runs them all, and its `node`. `plan` makes a replay cheap.
"""
