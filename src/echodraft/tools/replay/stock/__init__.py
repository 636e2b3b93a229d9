"""Models of the engines' own n-gram drafters at their default settings, which need no engine."""
