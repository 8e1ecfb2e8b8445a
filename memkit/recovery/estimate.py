"""Chooses the next batch size to try from the peaks and failures so far. Pure arithmetic."""

import math
from itertools import pairwise
from typing import NamedTuple

# Close enough to stop. Pools round and fragment, so the last few per cent cannot be predicted or relied on.
_TOLERANCE = 0.04
_ERRATIC_TOLERANCE = 0.10
_BLIND_TOLERANCE = 0.01
_BLIND_GROWTH = 4
# A jump aims this far below the estimate: a success sharpens the estimate, and a failure can take ten seconds.
_FIRST_AIM = 0.8
# Optimizer state hides the growth of small batches, so a jump goes at most this far past what is surely safe.
_BOLDNESS = 1.5
_LONGEST_JUMP = 128
_LONGEST_LATE_JUMP = 1.5


class Peak(NamedTuple):
    """What one trial took on the device that limits it."""

    bytes: int
    capacity: int
    resting: int
    """What was live after it: weights, gradients and optimizer state."""


class Estimator:
    def __init__(self, maximum: int) -> None:
        self.ran: dict[int, Peak | None] = {}
        self._maximum = maximum
        self._failed: int | None = None
        self._bound = maximum
        self._failures = 0

    @property
    def best(self) -> int:
        return max((size for size in self.ran if self._failed is None or size < self._failed), default=0)

    def failed(self, size: int, fitting_part: float) -> None:
        self._failures += 1
        self._failed = min(size, self._failed or size)
        self._bound = min(self._bound, size - 1, max(int(size * fitting_part), 1))

    def next_size(self) -> int | None:
        best = self.best
        if best > self._bound:  # the failure's figures misled
            self._bound = self._maximum if self._failed is None else self._failed - 1
        if not best:
            return max(self._bound // _BLIND_GROWTH, 1)
        peak, predicted = self.ran[best], self._predicted()
        ceiling = min(self._bound, predicted or self._bound)
        tolerance = _BLIND_TOLERANCE if peak is None else _ERRATIC_TOLERANCE if self._is_erratic() else _TOLERANCE
        if best >= ceiling or (ceiling < self._maximum and best >= ceiling * (1 - tolerance)):
            return None
        halfway = math.sqrt(best * (ceiling + 1))
        if peak is None:
            aim = halfway if self._failed else best * _BLIND_GROWTH
        elif self._failed and ceiling == self._failed - 1:
            aim = max(halfway, min(self._safe(best, peak), ceiling) * _FIRST_AIM) if self._failures == 1 else halfway
        elif best >= ceiling * _FIRST_AIM**2:
            aim = ceiling if ceiling == self._maximum else halfway if self._failed else ceiling * (1 - tolerance / 2)
        else:
            aim = self._jump(best, peak, predicted)
        return min(max(int(aim), best + 1), ceiling)

    def _jump(self, best: int, peak: Peak, predicted: int | None) -> float:
        safe = self._safe(best, peak)
        aim = min(predicted * _FIRST_AIM, safe * _BOLDNESS) if predicted else safe * _FIRST_AIM
        # A compiler that recomputes to fit flattens the peaks near the top.
        if peak.bytes - peak.resting > peak.capacity / 2:
            return min(aim, best * _LONGEST_LATE_JUMP) if predicted else best * _LONGEST_LATE_JUMP
        return min(max(aim, best * (_LONGEST_LATE_JUMP if predicted else 2)), best * _LONGEST_JUMP)

    def _is_erratic(self) -> bool:
        """Whether what a row costs has fallen between two large trials, as it does when XLA changes its plan."""
        large = sorted((size, peak) for size, peak in self.ran.items() if peak and peak.bytes > peak.capacity / 2)
        costs = [(peak.bytes - peak.resting) / size for size, peak in large if peak.resting < peak.bytes / 4]
        return any(later < earlier * (1 - 2 * _TOLERANCE) for earlier, later in pairwise(costs))

    @staticmethod
    def _safe(size: int, peak: Peak) -> float:
        """The size that would fill the device if all that a trial adds grew with the batch."""
        fixed = peak.resting // 2  # up to half of it is gradients, which are gone when activations peak
        return size * (peak.capacity - fixed) / max(peak.bytes - fixed, 1)

    def _predicted(self) -> int | None:
        """Where the line through the two largest trials meets the capacity. Peaks curve upwards, so this errs high."""
        measured = sorted((size, peak) for size, peak in self.ran.items() if peak and size <= self.best)
        if len(measured) < 2:
            return None
        (small, low), (large, high) = measured[-2:]
        if high.bytes <= low.bytes:
            return None
        return large + max(high.capacity - high.bytes, 0) * (large - small) // (high.bytes - low.bytes)
