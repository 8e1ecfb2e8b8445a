"""The one owner of memkit's dispatch modes: where they stand in a thread's stack, and how they enter new threads.

A program's own modes come and go in ``with`` blocks, each of which pops whatever is on top. So memkit's stay below.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from memkit_torch import internals

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_TURN_SECONDS = 0.02


class Interceptor:
    """Passes each operation on plain tensors to a handler, below autograd, in the threads that it has entered."""

    def __init__(self, handler: Handler, *, allows_compiling: bool = False) -> None:
        self._mode = internals.dispatch_mode(handler, allows_compiling=allows_compiling)
        self._has_entered = False

    def enter(self) -> None:
        stack = internals.dispatch_stack()
        if self._mode not in stack and not internals.is_tracing():
            place = sum(map(internals.is_own_mode, stack))
            internals.set_dispatch_stack([*stack[:place], self._mode, *stack[place:]])
            if not self._has_entered:
                self._has_entered = True
                # Autograd's threads let go of a mode after their pass has returned. One that gets its turn only while
                # Python is ending aborts the process.
                atexit.register(time.sleep, _TURN_SECONDS)

    def is_in_this_thread(self) -> bool:
        return self._mode in internals.dispatch_stack()

    def leave(self) -> bool:
        """Tells whether it had entered this thread."""
        stack = internals.dispatch_stack()
        if had_entered := self._mode in stack and not internals.is_tracing():
            internals.set_dispatch_stack([mode for mode in stack if mode is not self._mode])
        return had_entered

    @contextmanager
    def suspended(self) -> Iterator[None]:
        had_entered = self.leave()
        try:
            yield
        finally:
            if had_entered:
                self.enter()


def call_in_new_threads(callback: Callable[[], None]) -> None:
    """A profiler is the one thing that Python starts in each new thread."""
    earlier = threading.getprofile()

    def at_first_event(*event: Any) -> None:
        sys.setprofile(earlier)
        callback()
        if earlier:
            earlier(*event)

    threading.setprofile(at_first_event)
