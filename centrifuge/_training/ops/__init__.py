"""Attention on packed rows, and ops whose backward runs on the kept rows alone.

In reading order: `reference` defines them, and `rows` gathers. `tree` is exact attention; `linear` and `attention` are
the filtered ops, which `modules` wraps. Attention's `passes` give the spans of a `visibility` to our kernels, or to
other `libraries`. `head` is the fused cross-entropy. Each `*_reference` is a kernel's contract, which `*_cpu` launches.
"""
