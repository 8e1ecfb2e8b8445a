"""Warnings that point at the user's own line, and never raise."""

import os
import re
import sys
import traceback
import warnings

from memkit.model import MemkitError, MemkitWarning

_LIBRARY = re.compile(
    r"(?:site|dist)-packages|[/\\]lib(?:64)?[/\\]python\d|\\[Ll]ib\\|^<frozen"
    r"|^<eval_with_key|[/\\]c[a-z2-7]{51}\.py$"  # what a compiler wrote, in a cache that may be anywhere
)
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
_OWN_PREFIXES = (_OWN_FOLDER + os.sep, _OWN_FOLDER + "_")


def is_library_file(path: str) -> bool:
    """Whether a path in a traceback is installed code rather than the user's."""
    return path.startswith(_OWN_PREFIXES) or _LIBRARY.search(path) is not None


def describe(error: BaseException) -> str:
    try:
        return str(error) if isinstance(error, MemkitError) else f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def warn(message: str) -> None:
    """Warn on a path that must not raise, even where warnings are errors."""
    try:
        warnings.warn(message, MemkitWarning, stacklevel=users_stack_level())
    except MemkitWarning as warning:
        warnings.showwarning(warning, MemkitWarning, __file__, 0)


def users_stack_level() -> int:
    """The ``stacklevel`` at which the caller's warning points at the user's line, however deep it was found."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((level for level, file in enumerate(files, 1) if not is_library_file(file)), 2)
