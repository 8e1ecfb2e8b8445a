"""Finds the batch that fits, and survives a failure with the same result."""
