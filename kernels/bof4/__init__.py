"""Private: Triton kernels for BOF4 weights: quantizing, dequantizing, and products straight from the codes."""
