"""Decides when a job on a pretend card has shown its need."""

from itertools import pairwise
from weakref import WeakKeyDictionary

from memkit.model._sizes import MIB
from memkit.plugins import Peak

# The first step lacks the optimizer's state for most of its length, and the pool takes one more to settle.
FEWEST_STEPS = 3
_MOST_STEPS = 20
# A rise below this is bookkeeping, such as a list of losses.
_NOISE_BYTES = MIB
_STEPS_THAT_SHOW_GROWTH = 10
_STEADY_PASSES = 20
# Long enough to get past a short generation or two, whose passes mostly need less than the first did.
_ENOUGH_STEADY_PASSES = 100
MOST_PASSES = 5000
_MOST_FAILURES = 20


class Progress:
    def __init__(self, wanted_steps: int | None) -> None:
        self.steps = 0
        self.passes = 0
        """Since the last step."""
        self.failures_survived = 0
        self._wanted_steps = wanted_steps
        self._steps_of: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._after_steps: list[Peak] = []
        self._highest: Peak | None = None
        self._steady_passes = 0

    @property
    def is_steady(self) -> bool:
        return self._steady_passes >= _STEADY_PASSES

    @property
    def awaits_optimizer(self) -> bool:
        return 0 in self._steps_of.values()

    def expect_steps(self, optimizer: object) -> None:
        self._steps_of.setdefault(optimizer, 0)

    def end_step(self, optimizer: object, peak: Peak) -> bool:
        """Return whether that is enough. With several optimizers, the busiest one counts the steps."""
        lead = max(self._steps_of.values(), default=0)
        self._steps_of[optimizer] = self._steps_of.get(optimizer, 0) + 1
        self.passes = self._steady_passes = 0
        self.failures_survived = peak.failures
        if self._steps_of[optimizer] > lead:
            self.steps += 1
            self._after_steps.append(peak)
        if self.steps >= (self._wanted_steps or _MOST_STEPS):
            return True
        if self._wanted_steps or peak.batches_vary or min(self._steps_of.values()) < FEWEST_STEPS:
            return False
        return not _has_risen(*self._after_steps[-2:])

    def end_pass(self, peak: Peak) -> bool:
        """Return whether that is enough."""
        self.passes += 1
        self._steady_passes += 1
        if self._highest is None or _has_risen(self._highest, peak):
            self._highest, self._steady_passes = peak, 0
        if self.passes >= MOST_PASSES or peak.failures - self.failures_survived >= _MOST_FAILURES:
            return True
        if self._steps_of:  # gradients may be accumulating, so a step is still to come
            return False
        self.failures_survived = peak.failures
        return self._steady_passes >= _ENOUGH_STEADY_PASSES

    def growth_per_step(self) -> int | None:
        """By how much live memory has risen at each of the latest steps, if it has at all of them."""
        live = [peak.live_bytes for peak in self._after_steps[-_STEPS_THAT_SHOW_GROWTH - 1 :]]
        rises = [after - before for before, after in pairwise(live)]
        if len(rises) < _STEPS_THAT_SHOW_GROWTH or min(rises) < _NOISE_BYTES:
            return None
        return sum(rises) // len(rises)


def _has_risen(before: Peak, after: Peak) -> bool:
    figures = ("needed_bytes", "allocated_bytes", "live_bytes")
    return any(getattr(after, name) - getattr(before, name) >= _NOISE_BYTES for name in figures)
