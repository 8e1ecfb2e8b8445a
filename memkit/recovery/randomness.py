"""Saves the random generators, so that a failed attempt leaves no trace in them."""

import random
from collections.abc import Callable

from memkit.plugins import SavesRandomState, imported
from memkit.plugins._registry import active, guarded


def save(model: object) -> Callable[[], None]:
    """Return a function that puts the generators back as they are now."""
    numpy_random = imported("numpy.random")
    python_state = random.getstate()
    numpy_state = numpy_random and numpy_random.get_state(legacy=False)
    restorers = {}
    for backend, saver in active(SavesRandomState):
        with guarded(backend.name, "save its random state"):
            restorers[backend.name] = saver.save_random_state(model)

    def restore() -> None:
        random.setstate(python_state)
        if numpy_random:
            numpy_random.set_state(numpy_state)
        for name, restorer in restorers.items():
            with guarded(name, "restore its random state"):
                restorer()

    return restore
