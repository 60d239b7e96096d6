"""Private: Triton kernels of the filtered backward, and their launchers."""
