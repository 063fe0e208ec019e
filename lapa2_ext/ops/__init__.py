"""Biased attention: the op, its PyTorch version and its compiled kernels."""
