"""BOF4 4-bit weights.

In reading order: `options`, the `levels` and their `solver`, the `reference`, the `storage` format, the `quantizer`
with its `feedback`, the `products` and their `grouped` form with their launches `on_cpu` and `on_cuda`, and the
`linear` layer with what it has `stored` and its `weight`.
`hf` and `vllm` fit it in. The kernels are in kernels/bof4 and csrc/bof4.
"""
