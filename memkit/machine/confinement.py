"""Keeps a process on the cards that it was granted, whatever it puts in CUDA_VISIBLE_DEVICES."""

import os
from collections.abc import Callable, Collection

from memkit.machine import cuda


def confined(setting: str | None, granted: Collection[str]) -> str:
    """The value to use in place of this one. ``granted`` are UUIDs.

    A value that shows only granted cards stands. In any other, the numbers count among the granted cards, as they would
    in a container.
    """
    shown = cuda.visible_cards(setting)
    if setting is not None and all(card.uuid in granted for card in shown.values()):
        return setting
    numbers = {card.uuid: entry for entry, card in cuda.visible_cards(None).items()}
    entries = [numbers.get(uuid, uuid) for uuid in granted]
    if setting is None or not entries:
        return ",".join(entries)
    chosen = [entries[int(numbers.get(card.uuid, 0)) % len(entries)] for card in shown.values()]
    return ",".join(dict.fromkeys(chosen))


def intercept(replace: Callable[[str | None], str]) -> None:
    """Pass each new value of the variable through ``replace``. The driver may read it at any moment afterwards."""

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            is_ours = name == cuda.VISIBLE and isinstance(value, str)
            super().__setitem__(name, replace(value) if is_ours else value)

        def __delitem__(self, name: str) -> None:
            super().__delitem__(name)
            if name == cuda.VISIBLE:
                super().__setitem__(name, replace(None))

        def clear(self) -> None:
            for name in list(self):  # the inherited one would wait for ever for the variable to go
                del self[name]

    os.environ.__class__ = Environment
