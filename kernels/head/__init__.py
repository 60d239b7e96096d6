"""Private: Triton kernels of the fused head, and their launchers."""
