"""The drafter as Triton kernels. `drafting/host/` is their reference, bit for bit."""
