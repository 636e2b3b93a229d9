"""Faults of stock speculation. A file that is named for a patch goes when that patch lands."""
