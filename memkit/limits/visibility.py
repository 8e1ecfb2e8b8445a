"""Narrows the visible GPUs, and remembers how they were numbered before."""

import os

from memkit.model import LimitError
from memkit.probes import cuda
from memkit.probes.nvml import Card


class Visibility:
    def __init__(self) -> None:
        self._original = self._left = os.environ.get(cuda.VISIBLE)
        self._frozen: list[Card] | None = None

    def _entries(self) -> dict[str, Card]:
        setting = os.environ.get(cuda.VISIBLE)
        if setting != self._left and self._frozen is None:  # the program has made a choice of its own since
            self._original = self._left = setting
        return cuda.visible_cards(self._original)

    def numbered(self) -> list[Card]:
        """The cards as ``limit`` numbers them."""
        return list(self._entries().values())

    def current(self) -> list[Card]:
        """The cards as the frameworks number them."""
        return cuda.current_cards() if self._frozen is None else self._frozen

    def freeze(self) -> None:
        """A framework has started, so the variable no longer counts."""
        self._entries()
        self._frozen = self.current()

    def setting_for(self, devices: tuple[int, ...] | None) -> str | None:
        """The value of the variable that shows these devices, or ``LimitError`` if CUDA has read it already."""
        entries, present = self._entries(), os.environ.get(cuda.VISIBLE)
        if not entries:
            return present
        wanted = self._original if devices is None else ",".join(list(entries)[number] for number in devices)
        if list(cuda.visible_cards(wanted).values()) == self.current():
            return present
        if self._frozen is None and not cuda.has_read_visibility():
            return wanted
        if devices is None:
            return present
        raise LimitError(
            f"It is too late for devices={list(devices)}: CUDA has already counted its GPUs. Move memkit.limit(...) "
            "above the first call that asks for or about a GPU, or restart the notebook's kernel."
        )

    def show(self, setting: str | None) -> None:
        self._left = setting
        if setting is None:
            os.environ.pop(cuda.VISIBLE, None)
        else:
            os.environ[cuda.VISIBLE] = setting
