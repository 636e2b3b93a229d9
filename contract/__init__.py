"""Check what echodraft assumes of each engine against the engine's source. Nothing is imported."""
