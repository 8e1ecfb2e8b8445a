"""``isolated``: runs a function in a fresh process."""
