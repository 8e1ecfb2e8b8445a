"""The training steps of a job that marks none, as the backends report them."""

from collections.abc import Callable
from typing import TypeAlias

from memkit.machine.state import process_wide
from memkit.plugins import CountsSteps
from memkit.plugins._registry import capable, describe, guarded, registry, warn

Listener: TypeAlias = Callable[[bool], None]
"""Called at the end of each step, with whether that is the first step counted of another training loop."""


class Steps:
    """One turn of a loop may step several optimizers, so only the steps of one of them, the leader, count."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._asked: set[str] = set()
        self._leader: int | None = None
        self._since_leader: set[int] = set()
        registry().on_register.append(self._ask_backends)
        self._ask_backends()

    def listen(self, listener: Listener) -> None:
        self._listeners = [*self._listeners, listener]

    def stop(self, listener: Listener) -> None:
        self._listeners = [other for other in self._listeners if other != listener]

    def _ask_backends(self) -> None:
        for backend, counter in capable(CountsSteps):
            if backend.name not in self._asked:
                self._asked.add(backend.name)
                with guarded(backend.name, "count steps"):
                    counter.count_steps(self._stepped)

    def _stepped(self, optimizer: object) -> None:
        source = id(optimizer)
        if not self._listeners:
            self._leader = None
            return
        if self._leader not in (None, source) and source not in self._since_leader:
            self._since_leader.add(source)  # if it steps again before the leader does, it takes over
            return
        is_new_loop, self._leader = source != self._leader, source
        self._since_leader.clear()
        for listener in self._listeners:
            try:
                listener(is_new_loop)
            except Exception as problem:  # this runs inside the user's training step
                self.stop(listener)
                warn(f"memkit has stopped counting steps: {describe(problem)}")


steps = process_wide(Steps)
