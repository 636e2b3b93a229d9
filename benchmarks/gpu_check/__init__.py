"""Check and time echodraft's kernels on this machine's GPU, and write one JSON report.

    python -m benchmarks.gpu_check [--vllm FOLDER]

It runs from a checkout with torch, Triton, numba and numpy, and installs and downloads nothing.
`docs/gpu-check.md` describes the sections and the report.
"""
