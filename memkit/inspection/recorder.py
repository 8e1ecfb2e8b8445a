"""Reads this process's pools into one track for each device, at steps and between them."""

import threading
import time
from collections.abc import Sequence

from attrs import evolve

from memkit.inspection.track import Track
from memkit.machine.host import resident_bytes
from memkit.model import Allocator, Device, Sample
from memkit.plugins._pools import reported_pools

# A reading takes up to half a millisecond, too much for a very short step. So after the first steps, which are enough
# to show a fast leak, steps that memkit counts by itself are read no more often than this.
_STEPS_ALWAYS_READ = 200
_SHORTEST_GAP = 0.05


class Recorder:
    def __init__(self) -> None:
        self.steps = 0
        self._tracks: dict[int | None, Track] = {None: Track(None)}
        self._has_marks = False
        self._start = self._last_reading = time.monotonic()
        self._steps_in_loop = 0
        self._lock = threading.RLock()

    def tracks(self) -> dict[int | None, Track]:
        """By device index. ``None`` is the host."""
        return self._tracks.copy()

    def track(self, index: int | None) -> Track:
        return self._tracks.get(index) or self._tracks.setdefault(index, Track(Device(kind="gpu", index=index)))

    def mark_step(self) -> None:
        """A step that the user marks. From the first one on, only those count."""
        if not self._has_marks:
            self._has_marks, self.steps = True, 0
            with self._lock:
                for track in self.tracks().values():
                    track.forget_steps()
        self.steps += 1
        self._read_step()

    def count_step(self, is_new_loop: bool) -> None:
        """A step that a backend reports."""
        if self._has_marks:
            return
        if is_new_loop:
            self._steps_in_loop = 0
            for track in self.tracks().values():
                track.start_loop()
        self.steps += 1
        self._steps_in_loop += 1
        if self._steps_in_loop <= _STEPS_ALWAYS_READ or time.monotonic() - self._last_reading >= _SHORTEST_GAP:
            self._read_step()

    def _read_step(self) -> None:
        for track, live in self.sample():
            track.end_step(self.steps, live)
        self._last_reading = time.monotonic()

    def sample(self) -> list[tuple[Track, int]]:
        """Add a point to each timeline, and return the live bytes."""
        now = Sample(seconds=round(time.monotonic() - self._start, 3), step=self.steps)
        pools = {self.track(index): together(list(found.values())) for index, found in reported_pools().items()}
        if not pools:
            pools = {self.track(None): Allocator(allocated_bytes=resident_bytes())}
        with self._lock:
            is_first = not any(track.samples.points for track in self.tracks().values())
            for track, pool in pools.items():
                if not is_first and not track.samples.points:  # the pool is new, so all of its peak counts
                    track.counter = 0
                reserved = track.inferred_pool if pool.reserved_bytes is None else pool.reserved_bytes
                track.add(evolve(now, live_bytes=pool.allocated_bytes, peak_bytes=pool.peak_bytes, pool_bytes=reserved))
        return [(track, pool.allocated_bytes) for track, pool in pools.items() if pool.allocated_bytes is not None]

    def renew_lock(self) -> None:
        """For a forked child, in which the thread that held the lock may not exist."""
        self._lock = threading.RLock()


def together(pools: Sequence[Allocator]) -> Allocator:
    """The frameworks' pools on one device as one. Peaks do not add up, since they need not coincide."""
    if len(pools) <= 1:
        return pools[0] if pools else Allocator()

    def total(name: str) -> int | None:
        sizes = [getattr(pool, name) for pool in pools]
        return None if None in sizes else sum(sizes)

    return Allocator(
        allocated_bytes=total("allocated_bytes"),
        reserved_bytes=total("reserved_bytes"),
        limit_bytes=total("limit_bytes"),
        limit_kind="pool" if all(pool.limit_kind for pool in pools) else None,
    )
