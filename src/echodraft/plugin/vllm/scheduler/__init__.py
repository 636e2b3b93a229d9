"""What runs in the engine core, beside the scheduler."""
