"""Looks at the running process."""
