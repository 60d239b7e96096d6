"""Private: the plain-PyTorch definition of each op."""
