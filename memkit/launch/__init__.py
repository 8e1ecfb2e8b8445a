"""``memkit run``: the launcher, and its agent in each Python process under it."""
