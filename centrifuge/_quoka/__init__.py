"""QuoKA sparse attention.

In reading order: `options`, the `reference`, the `planning` of chunks, the `op` and its `paged` form, the `module`,
the choice of `heads`, and `decoding`.
`launching` and `on_cpu` start the kernels, and `checks` proves them on the user's device.
`hf` and `vllm` fit it in. The kernels are in kernels/quoka and csrc/quoka.
"""
