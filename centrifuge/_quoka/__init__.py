"""QuoKA sparse attention.

In reading order: `options`, the `reference`, the `planning` of chunks, the `op` and its `paged` form, the `module`,
the choice of `heads`, `decoding`, and the launch `on_cpu`.
`hf` and `vllm` fit it in. The kernels are in kernels/quoka and csrc/quoka.
"""
