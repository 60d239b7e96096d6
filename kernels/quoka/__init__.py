"""Private: Triton kernels for QuoKA attention: probes, key scores, the choice of keys, and attention to them."""
