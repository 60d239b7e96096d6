"""Ops whose backward runs on the kept rows alone.

In reading order: `reference` defines them, and `rows` gathers. `linear` and `attention` are the public ops, which
`modules` wraps. Attention's `passes` turn a `visibility` into spans for the kernels, or call other `libraries`. A
`packing` is a batch without its padding and copies, and `shared` is attention on that. `head` is the fused
cross-entropy. Each `*_reference` is a kernel's contract, and each `*_cpu` launches it.
"""
