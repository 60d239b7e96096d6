"""Packs a batch into one sequence of its distinct rows, with no padding and no copies. Nothing here is approximate.

- `rows`: a `Packing` says which rows are computed, and moves tensors between them and the batch.
- `slices`: one rank's share of them, under sequence parallelism.
- `copies`: finds the rows that are copies of others. `inputs` says what must be equal in them.
- `request`: a call of the backbone. `documents`, `masks`, `mask_ranges` and `mask_reader` read who may see whom in it.
- `positions`: counts left padding out of them. `rotary`: the lengths at which that would change a table.
- `layout`: where one pass's rows lie.
- `packer`: packs each layer's `arguments`, and makes its result `lazy`.
- `hooks`, `sources` and `merged`: whether copies may add up their gradients.
- `loss`: cross-entropy on packed rows. `logits`: the head on packed rows, for a loss that needs the whole batch's.
"""
