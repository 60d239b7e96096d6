"""Packs a batch into one sequence of its distinct rows, with no padding and no copies. Nothing here is approximate.

In reading order: the `rows`, and the `copies` among them; the `layout` that `masks` and `documents` give a batch; the
`packer` of a layer's `arguments`, whose results are `lazy`; the `probe` with its `trials`, and the `hooks`, which say
whether a layer may be packed; the `sources` of an input and the `merged` hidden states, which say whose copies may add
up their gradients; and the `loss` on packed rows.
"""
