"""What is known of an operation before it runs: its tensors, its kind, and the line that called it."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from memkit._shipped import is_library_file
from memkit_torch import internals
from memkit_torch.batches import tensors_in

# These take only the shape of their first argument, or overwrite it.
_IGNORES_FIRST = re.compile(r"new_\w+|\w+_like|(copy|fill|zero|random|normal|uniform|exponential|bernoulli)_")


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


class Operation(NamedTuple):
    function: Any
    namespace: str
    name: str
    is_view: bool
    ignores_first: bool
    written: tuple[tuple[int, str], ...]
    """The position and the name of each argument that it changes."""


@cache
def describe(function: Any) -> Operation:
    namespace, name = function.name().split(".")[0].split("::")
    # lift_fresh is a view in name only: it is how torch.tensor(...) hands over what it has made.
    is_view = (function.is_view and name != "lift_fresh") or sys.modules["torch"].Tag.inplace_view in function.tags
    ignores_first = _IGNORES_FIRST.fullmatch(name) is not None
    return Operation(function, namespace, name, is_view, ignores_first, internals.written_arguments(function))


class Call(NamedTuple):
    operation: Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Any]

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        return cls(describe(function), args, kwargs, tensors_in((args, kwargs)))

    def run(self) -> Any:
        return self.operation.function(*self.args, **self.kwargs)

    @property
    def is_on_card(self) -> bool:
        return any(tensor.is_cuda for tensor in self.tensors) or str(self.kwargs.get("device")).startswith("cuda")

    @property
    def written(self) -> list[Any]:
        args, kwargs = self.args, self.kwargs
        return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in self.operation.written])

    @property
    def read(self) -> list[Any]:
        """The tensors on whose values the result depends."""
        tensors = self.tensors[1:] if self.operation.ignores_first else self.tensors
        return [tensor for tensor in tensors if tensor is not self.kwargs.get("out")]
