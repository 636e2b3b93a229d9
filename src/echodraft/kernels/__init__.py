"""Triton kernels, one folder an operation."""
