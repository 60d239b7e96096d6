"""Training that computes each row that matters once.

Imports point down this list: `patch` and the other public names; the `trainers`' glue; the `model` that is patched;
`filtering`, which is approximate; `packing`, which is exact; and the `ops`.
"""
