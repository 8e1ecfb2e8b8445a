"""What passes between ``isolated`` and its child, over a socket that only the two of them have."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from memkit.model import Diagnosis


class Request(NamedTuple):
    argv: Sequence[str]
    inherit_limits: Callable[[], None]
    call: bytes
    """Still pickled, since unpickling it may start a framework, which must be capped first."""


class Reply(NamedTuple):
    payload: bytes
    """The pickled result or, if there is a traceback, the error."""
    traceback: str | None = None
    diagnosis: Diagnosis | None = None
