"""What runs in each worker. Start with `runner`, which has a decode step from top to bottom."""
