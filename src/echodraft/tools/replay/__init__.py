"""Measure a drafter on recorded conversations, with no model and no engine."""
