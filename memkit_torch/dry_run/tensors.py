"""Finds the tensors among an operation's arguments, and the line that called it."""

import linecache
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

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


def users_line() -> str:
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not is_library_file(path := frame.f_code.co_filename):
            return f"{os.path.basename(path)}:{number}"
    return "a library's line"


def calling_source() -> str:
    """The text of the line that called the operation, whether it is the user's or a library's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith("memkit_torch."):
            return linecache.getline(frame.f_code.co_filename, number)
    return ""
