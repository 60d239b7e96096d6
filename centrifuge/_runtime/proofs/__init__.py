"""A kernel is checked on the user's own device before its first use.

In reading order: a `variant` says what to check. Its `trial` runs the kernel between `fences` of NaN, and `apart` from
the caller's state. `verdicts` makes each check once, `timings` finds the fastest of the kernels that passed, and
`store` keeps both for later runs.
"""
