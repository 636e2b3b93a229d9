"""The drafter's host backend, compiled with numba."""
