"""What passes between ``isolated`` and its child, over a socket that only the two of them have."""

import io
import marshal
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle leaves out the file's name, which tracebacks and the holders' locations need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(call: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(call)
    return file.getvalue()
