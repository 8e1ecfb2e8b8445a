"""A child process, its end, and the messages between it and memkit."""
