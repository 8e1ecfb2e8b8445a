"""A child process, memkit's way into it, the messages that it sends back, and the explanation of its end."""
