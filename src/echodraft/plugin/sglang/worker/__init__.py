"""The speculative workers, which run each step in SGLang's scheduler."""
