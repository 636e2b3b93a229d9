"""What runs in a process that takes requests: an API server, or the caller of `vllm.LLM`."""
