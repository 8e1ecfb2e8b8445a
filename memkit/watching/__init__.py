"""What acts inside the job to observe it: ``watch``, the exception hooks and ``release``."""
