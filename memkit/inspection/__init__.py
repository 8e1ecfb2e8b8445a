"""Turns the state of this process into facts: pools, holders and growth."""
