"""One workaround for each pull request in `patches/vllm`.

Once every supported release has the patch, delete its file here and its line in `processes.py`.
"""
