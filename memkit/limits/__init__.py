"""One budget for the process, and its shares."""
