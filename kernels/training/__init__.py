"""Triton kernels of the filtered backward: attention, the row gather, and the head's cross-entropy."""
