"""What runs as vLLM reads its arguments. `capabilities`, `backends` and `sizing` need no engine."""
