"""``estimate``: runs a job for a few steps on a pretend card, where it can change none of the user's files."""
