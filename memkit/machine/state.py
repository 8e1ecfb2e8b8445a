"""The one owner of what exists once in a process. Nothing is made, or read from the environment, at import."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_instances: dict[object, Any] = {}
_lock = threading.RLock()


def process_wide(make: Callable[[], T]) -> Callable[[], T]:
    """Return a function that gives the process's one ``make()``, made at first use. A forked child inherits it."""

    def instance() -> T:
        if make not in _instances:
            with _lock:
                if make not in _instances:
                    _instances[make] = make()
        made: T = _instances[make]
        return made

    return instance


def _renew_lock() -> None:
    """The thread that held the lock may not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
