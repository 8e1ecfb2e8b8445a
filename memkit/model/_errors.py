"""What memkit raises and warns."""


class MemkitError(Exception):
    """The base of memkit's own errors."""


class LimitError(MemkitError):
    """A cap cannot be set as asked. Nothing was changed."""


class BadLimitError(LimitError, ValueError):
    """An argument of ``limit`` is wrong, so callers may catch it as either kind."""


class MemkitWarning(UserWarning):
    """Something that the user should know and that does not stop the call."""
