"""The self-check and the kernels' warm-up, which run once the scheduler is complete."""
