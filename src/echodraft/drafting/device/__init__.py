"""The Triton backend: the drafter's state on a device, and the launches of its kernels."""
