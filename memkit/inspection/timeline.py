"""Readings over time in bounded memory, and the test for steady growth."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from attrs import evolve

from memkit.model import Sample

T = TypeVar("T")

_MOST_POINTS = 1000
# The first steps make optimizer state, workspaces and compiled graphs.
_WARM_UP_STEPS = 2
_WINDOWS = 4
_SHORTEST_LATE_RISE = 12
# Each window must bring at least this part of the average rise, or the growth has levelled off.
_EVENNESS = 0.3


class Series(Generic[T]):
    """When it is full, neighbours merge and later points stand for twice as many readings."""

    def __init__(self, merge: Callable[[T, T], T]) -> None:
        self.points: list[T] = []
        self._merge = merge
        self._stride = self._in_last = 1

    def add(self, point: T) -> None:
        if self.points and self._in_last < self._stride:
            self.points[-1] = self._merge(self.points[-1], point)
            self._in_last += 1
            return
        if len(self.points) == _MOST_POINTS:
            self.points = list(map(self._merge, self.points[::2], self.points[1::2]))
            self._stride *= 2
        self.points.append(point)
        self._in_last = 1


def later_with_peak(earlier: Sample, later: Sample) -> Sample:
    peak = max(earlier.peak_bytes or 0, later.peak_bytes or 0) or None
    return evolve(later, peak_bytes=peak, used_bytes=later.used_bytes or earlier.used_bytes)


class Reading(NamedTuple):
    live: int
    step: int


class Trend(NamedTuple):
    bytes_per_step: int
    steps: int
    live: int


def trend(readings: Sequence[Reading]) -> Trend | None:
    """Growth that lasts, since warm-up or else in the last part of the run."""
    settled = readings[max(_WARM_UP_STEPS, len(readings) // 5) :]
    while not (found := _steady_rise(settled)) and len(settled) >= 2 * _SHORTEST_LATE_RISE:
        settled = settled[len(settled) // 2 :]
    return found


def _steady_rise(settled: Sequence[Reading]) -> Trend | None:
    """The floor of live memory rises in every quarter, by more in all than it swings."""
    if len(settled) < _WINDOWS:
        return None
    edges = [len(settled) * index // _WINDOWS for index in range(_WINDOWS + 1)]
    floors = [min(settled[start:stop]) for start, stop in pairwise(edges)]
    rises = [later.live - earlier.live for earlier, later in pairwise(floors)]
    swing = max(earlier.live - later.live for earlier, later in pairwise(settled))
    if min(rises) <= max(_EVENNESS * sum(rises) / len(rises), 0) or sum(rises) <= swing:
        return None
    rate = sum(rises) // (floors[-1].step - floors[0].step)
    return Trend(rate, settled[-1].step - settled[0].step + 1, settled[-1].live) if rate else None
