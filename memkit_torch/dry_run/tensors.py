"""Finds the tensors among an operation's arguments, and the user's line that called it."""

import linecache
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from memkit.plugins import is_library_file


def tensors_in(value: object) -> list[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value if not isinstance(item, int | float | str) for tensor in tensors_in(item)]
    return tensors_in(list(value.values())) if isinstance(value, Mapping) else []


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """An operation's argument, with each tensor in it replaced."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return replace(value)
    return [replaced(item, replace) for item in value] if isinstance(value, list | tuple) else value


class Line(NamedTuple):
    place: str
    source: str


def users_line() -> Line:
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not is_library_file(path := frame.f_code.co_filename):
            return Line(f"{os.path.basename(path)}:{number}", linecache.getline(path, number))
    return Line("a library's line", "")
