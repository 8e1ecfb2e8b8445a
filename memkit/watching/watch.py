"""``watch``: a timeline of the process's memory."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import FrameType, TracebackType

from attrs import evolve

from memkit.causes.figures import capacity
from memkit.diagnosis.api import diagnose
from memkit.inspection.growth import watched
from memkit.inspection.holders import census, holders
from memkit.inspection.track import Track
from memkit.inspection.usage import device_usage
from memkit.machine.host import host_usage, resident_bytes
from memkit.model import Allocator, Device, Diagnosis, MemkitError, Sample
from memkit.plugins._pools import reported_pools
from memkit.plugins._registry import describe, warn
from memkit.reading import exceptions
from memkit.render.files import check_writable, replace_file
from memkit.render.report import Report

_SAMPLE_SECONDS = 0.25
# A killed run leaves what was last written. Writing is slow, so the gaps double up to this.
_LONGEST_WRITE_GAP = 15.0


def watch(path: str | os.PathLike[str] | None = None) -> "Watch":
    """Record memory inside a ``with`` block. With a ``path``, keep an HTML report there, even if the run dies."""
    if path is None:
        return Watch()
    return Watch(partial(_write_page, check_writable(path)))


def _write_page(path: Path, report: Report) -> None:
    replace_file(path, report.to_html().encode())


class Watch:
    """The context manager that ``watch`` returns."""

    def __init__(self, _publish: Callable[[Report], None] | None = None) -> None:
        self._publish = _publish
        self._tracks: dict[int | None, Track] = {None: Track(None)}
        self._steps = 0
        self._is_running = False
        self._start: float | None = None
        self._final: Report | None = None
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, name="memkit-watch", daemon=True)
        self._pid = os.getpid()

    def __enter__(self) -> "Watch":
        if self._start is not None:
            raise MemkitError("A watch runs once. Call memkit.watch() again for another.")
        self._start = time.monotonic()
        self._sample_machine()
        self._sample()
        self._is_running = True
        watched().begin(self._tracks)
        self._sampler.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finish(error)

    def step(self) -> None:
        """Mark the end of a step. Call it at the same place in every turn of the loop."""
        if not self._is_running:
            raise MemkitError("step() belongs inside the block: with memkit.watch() as watch: ...")
        self._steps += 1
        for track, live in self._sample():
            track.end_step(self._steps, live)

    def report(self) -> Report:
        """The findings so far or, after the block, at its end."""
        return self._final or self._report(frames=(), finished=False)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def _finish(self, error: BaseException | None, diagnosis: Diagnosis | None = None) -> None:
        if os.getpid() != self._pid or not self._is_running:
            return
        self._stop.set()
        self._sampler.join()
        try:
            self._sample_machine()
            self._sample()
            frames = [frame for frame, _ in exceptions.frames(error)] if error else []
            if error and (found := exceptions.find(error)):
                diagnosis = diagnosis or diagnose(error)
                watched().note_failure(found[0], frames, self._tracks)
            self._final = self._report(frames=frames, finished=True, diagnosis=diagnosis)
            if self._publish:
                self._publish(self._final)
        except Exception as problem:  # it must not take the place of the user's own error
            warn(f"memkit.watch could not finish its report: {describe(problem)}")
        finally:
            self._is_running = False
            watched().end(self._tracks)

    def _keep_sampling(self) -> None:
        gap, due = _SAMPLE_SECONDS, 0.0
        try:
            while True:
                if self._publish and time.monotonic() >= due:
                    self._publish(self._report(frames=None, finished=False))
                    gap = min(gap * 2, _LONGEST_WRITE_GAP)
                    due = time.monotonic() + gap
                if self._stop.wait(_SAMPLE_SECONDS):
                    return
                self._sample_machine()
                self._sample()
        except Exception as problem:
            warn(f"memkit.watch has stopped sampling between steps: {describe(problem)}")

    def _track(self, index: int) -> Track:
        with self._lock:
            return self._tracks.get(index) or self._tracks.setdefault(index, Track(Device(kind="gpu", index=index)))

    def _sample_machine(self) -> None:
        """The driver's and the system's figures, which are too slow to read on every step."""
        cards = [card for card in device_usage() if card.allocators]
        for card in cards:
            track, pool = self._track(card.device.index or 0), _together(list(card.allocators.values()))
            track.device, track.capacity = card.device, capacity(pool, card.device)
            track.cap, track.inferred_pool = pool.limit_bytes if pool.limit_kind else None, pool.reserved_bytes
            if card.device.total_bytes and card.device.free_bytes is not None:
                track.used = card.device.total_bytes - card.device.free_bytes
        if not cards:
            host, track = host_usage(), self._tracks[None]
            reachable = (host.process_bytes or 0) + (host.available_bytes or 0)
            track.cap, track.capacity = (
                host.container_limit_bytes,
                min(host.container_limit_bytes or reachable, reachable),
            )

    def _sample(self) -> list[tuple[Track, int]]:
        now = Sample(seconds=round(time.monotonic() - (self._start or 0), 3), step=self._steps)
        pools = {self._track(index): _together(list(found.values())) for index, found in reported_pools().items()}
        if not pools:
            pools = {self._tracks[None]: Allocator(allocated_bytes=resident_bytes())}
        with self._lock:
            for track, pool in pools.items():
                reserved = track.inferred_pool if pool.reserved_bytes is None else pool.reserved_bytes
                track.add(evolve(now, live_bytes=pool.allocated_bytes, peak_bytes=pool.peak_bytes, pool_bytes=reserved))
        return [(track, pool.allocated_bytes) for track, pool in pools.items() if pool.allocated_bytes is not None]

    def _report(self, frames: Sequence[FrameType] | None, finished: bool, diagnosis: Diagnosis | None = None) -> Report:
        with self._lock:
            tracks = [track for track in self._tracks.values() if track.device] or [self._tracks[None]]
        failed = diagnosis.failure.device.index if diagnosis and diagnosis.failure.device else -1
        growths = {track: track.growth(frames) for track in tracks}
        track = max(tracks, key=lambda t: (bool(t.device and t.device.index == failed), bool(growths[t]), t.peak))
        timeline = tuple(track.samples.points)
        held = diagnosis.holders if diagnosis else ()
        if not held and frames is not None:
            pools = reported_pools().get(track.device.index or 0, {}) if track.device else {}
            held = holders(census(track.device, frames), _together(list(pools.values())).allocated_bytes)
        return Report(
            device=track.device,
            steps=self._steps,
            seconds=timeline[-1].seconds if timeline else 0,
            peak_bytes=track.peak or None,
            cap_bytes=track.cap,
            timeline=timeline,
            growth=growths[track],
            holders=held,
            diagnosis=diagnosis,
            finished=finished,
        )


def _together(pools: Sequence[Allocator]) -> Allocator:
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
