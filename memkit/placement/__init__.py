"""Claims on cards and the queue for them, shared between the users of one machine without a daemon."""

JOB = "MEMKIT_JOB"
"""The variable that passes the name of a job with a claim to the processes that it starts."""
