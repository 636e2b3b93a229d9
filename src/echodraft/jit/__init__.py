"""Compile with numba, and keep the compiled code on disk."""
