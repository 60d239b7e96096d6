"""Attention on packed rows, and ops whose backward runs on the kept rows alone.

In reading order: `reference` defines them, and `rows` moves the kept ones, by `gathering`. `tree` is exact attention;
`linear` and `attention` are the filtered ops, which `modules` wraps. Attention's `passes` give the spans of a
`visibility` to the fastest of the `candidates`, or to other `libraries`. `head` is the fused cross-entropy.

Each `*_reference` is a kernel's contract, which the other `spans_*` and `logits_*` keep. `attention_checks` and
`head_check` show on the user's device that they do.
"""
