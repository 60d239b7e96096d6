"""BOF4 4-bit weights.

In reading order: `options`, the `levels` and their `solver`, the `reference`, the `storage` format, the `quantizer`
with its `methods` and `feedback`, the `products` and their `grouped` form, and the `linear` layer with what it has
`stored` and its `weight`.
`launching`, `on_cpu` and `on_cuda` start the kernels, and `checks` proves them on the user's device.
`hf` and `vllm` fit it in. The kernels are in kernels/bof4 and csrc/bof4.
"""
