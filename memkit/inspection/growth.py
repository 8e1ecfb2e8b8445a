"""What the running watches have seen, for the diagnosis of a failure inside one of them."""

import os
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import TypeAlias

from memkit.inspection.track import Track
from memkit.machine.state import process_wide
from memkit.model import Growth

Tracks: TypeAlias = Mapping[int | None, Track]
"""One watch's tracks by device index. ``None`` is the host."""

# The exception gets a mark, since keeping the exception itself would keep its frames and their tensors.
_MARK = "_memkit_watch"


class Watched:
    def __init__(self) -> None:
        self._running: list[Tracks] = []
        self._last_failure: tuple[str, dict[int | None, Growth | None]] | None = None

    def begin(self, tracks: Tracks) -> None:
        self._running.append(tracks)

    def end(self, tracks: Tracks) -> None:
        self._running = [other for other in self._running if other is not tracks]

    def note_failure(self, error: BaseException, frames: Sequence[FrameType], tracks: Tracks) -> None:
        """Keep the growth that a watch saw, since the error that ends it may be diagnosed only later."""
        growths = {index: track.growth(frames) for index, track in tracks.items()}
        self._last_failure = vars(error).setdefault(_MARK, os.urandom(8).hex()), growths

    def growth_before(self, error: BaseException, frames: Sequence[FrameType], index: int | None) -> Growth | None:
        """What a watch around this failure saw on its device."""
        if self._last_failure and self._last_failure[0] == vars(error).get(_MARK):
            return self._last_failure[1].get(index)
        tracks = [tracks.get(index) for tracks in self._running]
        return next((growth for track in tracks if track and (growth := track.growth(frames))), None)


watched = process_wide(Watched)
