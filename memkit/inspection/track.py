"""The timeline of one device, or of the host."""

from collections.abc import Sequence
from types import FrameType

from attrs import evolve

from memkit.inspection.census import Census, census
from memkit.inspection.holders import holder_of
from memkit.inspection.timeline import Reading, Series, later_with_peak, trend
from memkit.model import Device, Growth, Holder, Sample
from memkit.model._sizes import MIB

# A process's resident size creeps up by itself, as its heap and caches settle.
_HOST_NOISE = 32 * MIB
_HOST_EARLY_NOISE = 4 * MIB
# With no holder to show for it, a few rising steps may be chance.
_STEPS_WITHOUT_A_HOLDER = 10
_FIRST_READINGS = 2
# Allocators round even a scalar up to about this.
_SMALLEST_BLOCK = 512


class Track:
    def __init__(self, device: Device | None) -> None:
        self.device = device
        self.samples = Series(later_with_peak)
        self.cap: int | None = None
        self.capacity: int | None = None
        self.used: int | None = None
        self.inferred_pool: int | None = None
        self._readings: Series[Reading] = Series(min)
        self.counter: int | None = None
        self._baseline: Census | None = None

    @property
    def peak(self) -> int:
        return max((sample.peak_bytes or 0 for sample in self.samples.points), default=0)

    def add(self, sample: Sample) -> None:
        """The sample's peak is the framework's counter, which may be older than the watch until it moves."""
        counter, moved = sample.peak_bytes, self.counter not in (None, sample.peak_bytes)
        self.counter = counter
        self.samples.add(evolve(sample, peak_bytes=counter if moved else sample.live_bytes, used_bytes=self.used))
        self.used = None  # it is read less often than the pools, and an old figure would contradict them

    def end_step(self, step: int, live: int) -> None:
        first = self._readings.points[_FIRST_READINGS - 1 : _FIRST_READINGS]
        noise = 0 if self.device else _HOST_EARLY_NOISE
        # A census takes time, so a run whose memory does not rise never has one.
        if self._baseline is None and first and live > first[0].live + noise:
            self._baseline = census(self.device, named_only=True)
        self._readings.add(Reading(live, step))

    def start_loop(self) -> None:
        """Judge growth afresh: another model's steps say nothing of this one's."""
        self._readings, self._baseline = Series(min), None

    def forget_steps(self) -> None:
        self.start_loop()
        self.samples.points = [evolve(sample, step=0) for sample in self.samples.points]

    def growth(self, frames: Sequence[FrameType] | None, live: int | None = None) -> Growth | None:
        """Without ``frames``, as from the sampling thread, no holder is looked for. ``live`` is a later reading."""
        found = trend(self._readings.points)
        if not found or (self.device is None and found.bytes_per_step * found.steps < _HOST_NOISE):
            return None
        if live is not None and live < found.live - found.bytes_per_step * found.steps / 2:
            return None  # it has been freed since the last step
        piled, swollen = ((), ()) if frames is None else self._grown(frames, found.bytes_per_step)
        is_leak = bool(piled) or (not swollen and found.steps >= _STEPS_WITHOUT_A_HOLDER)
        if not is_leak and found.steps < _STEPS_WITHOUT_A_HOLDER:
            return None
        return Growth(
            bytes_per_step=found.bytes_per_step,
            steps=found.steps,
            steps_left=self._steps_left(found.bytes_per_step, found.live),
            is_leak=is_leak,
            holders=piled or swollen,
        )

    def _steps_left(self, rate: int, live: int) -> int | None:
        recent_peak = max([live, *(sample.peak_bytes or 0 for sample in self.samples.points[-10:])])
        return None if self.capacity is None else max(self.capacity - recent_peak, 0) // rate

    def _grown(self, frames: Sequence[FrameType], rate: int) -> tuple[tuple[Holder, ...], tuple[Holder, ...]]:
        """The holders that have gained storages, and those whose storages have only become larger."""
        piled: list[Holder] = []
        swollen: list[Holder] = []
        now, before = census(self.device, frames, named_only=True), self._baseline or {}
        for key, group in sorted(now.items(), key=lambda item: -item[1].bytes):
            if earlier := before.get(key):
                more = group.storages - earlier.storages
                if more >= 0 and group.bytes - earlier.bytes + more * _SMALLEST_BLOCK >= rate / 2:
                    (piled if more else swollen).append(holder_of(key, group))
        return tuple(piled[:3]), tuple(swollen[:3])
