"""Turns text and exceptions into the facts of a failure."""
