"""``diagnose``, ``is_oom`` and ``scan``: joins reading, inspection, causes and advice."""
