"""Benchmarks that run from a checkout. As a regular package, no installed one can hide it."""
