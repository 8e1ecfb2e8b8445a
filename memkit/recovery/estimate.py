"""Chooses the next batch size to try from the peaks and failures so far. Pure arithmetic."""

import math
from typing import NamedTuple

# Close enough to stop. Pools round and fragment, so the last few per cent cannot be predicted or relied on.
_TOLERANCE = 0.04
_BLIND_TOLERANCE = 0.01
_BLIND_GROWTH = 4
# A jump aims this far below the estimate: a success sharpens the estimate, and a failure can take ten seconds.
_FIRST_AIM = 0.8
# Optimizer state hides the growth of small batches, so a jump goes at most this far past what is surely safe.
_BOLDNESS = 1.5
_LONGEST_JUMP = 128
_SHORTEST_JUMP = 1.5
# Under a compiler that recomputes, neighbouring sizes get different plans, so a finer search finds only noise.
_ELASTIC_TOLERANCE = 0.09
_ELASTIC_AIM = 0.95
# A size this far above what fits without recomputing shows whether the compiler does it here.
_PROBE = 1.08
# A pool hands out its last piece whole, so a peak this high says nothing of what was needed.
_FULL = 0.99
_SIGNIFICANT_BITS = 7


class Peak(NamedTuple):
    """What one trial took on the device that limits it."""

    bytes: int
    capacity: int
    resting: int
    """What was live after it: weights, gradients and optimizer state."""
    recomputes: bool = False
    """Whether a compiler may trade time for memory as the device fills."""

    @property
    def is_large(self) -> bool:
        return self.bytes - self.resting > (self.capacity - self.resting) / 2


def _rounded(size: int) -> int:
    """Down by under 2%, to a size with small factors. XLA's plans for sizes with a large one take more memory."""
    spare = max(size.bit_length() - _SIGNIFICANT_BITS, 0)
    return size >> spare << spare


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

    def fitting_part(self, request: int | None, failed: Peak | None) -> float:
        """For a compiled step, which asks for nearly all that it needs at once, on top of its inputs."""
        known = self.ran.get(self.best)
        if not request or not known or not known.recomputes:
            return 1.0
        inputs = max(failed.bytes - known.resting, 0) if failed else 0
        # A higher peak is not the inputs, but an earlier part of the trial.
        return min((known.capacity - known.resting) / (request + (inputs if inputs < request / 2 else 0)), 1.0)

    def failed(self, size: int, fitting_part: float) -> None:
        self._failures += 1
        self._failed = min(size, self._failed or size)
        self._bound = min(self._bound, size - 1, max(int(size * fitting_part), 1))

    def next_size(self) -> int | None:
        best = self.best
        if best > self._bound:  # the failure's figures misled
            self._bound = self._maximum if self._failed is None else self._failed - 1
        if not best:
            return max(self._bound // _BLIND_GROWTH, min(self._bound, 2))  # BatchNorm refuses a batch of 1
        peak = self.ran[best]
        if peak and peak.recomputes and peak.is_large:
            return self._stretch(best, peak)
        predicted = self._predicted()
        ceiling = min(self._bound, predicted or self._bound)
        tolerance = _BLIND_TOLERANCE if peak is None else _TOLERANCE
        if self._is_close(best, ceiling, tolerance):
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
        size = _rounded(int(aim)) if peak and peak.recomputes and aim < ceiling else int(aim)
        return min(max(size, best + 1), ceiling)

    def _is_close(self, best: int, ceiling: int, tolerance: float) -> bool:
        """Whether to stop. The user's own maximum must be reached exactly."""
        return best >= ceiling or (ceiling < self._maximum and best >= ceiling * (1 - tolerance))

    def _jump(self, best: int, peak: Peak, predicted: int | None) -> float:
        safe = self._safe(best, peak)
        aim = min(predicted * _FIRST_AIM, safe * _BOLDNESS) if predicted else safe * _FIRST_AIM
        if not predicted and len(self.ran) > 1:
            shortest: float = _BLIND_GROWTH  # flat peaks tell nothing
        else:
            shortest = _SHORTEST_JUMP if predicted or peak.is_large else 2
        return min(max(aim, best * shortest), best * _LONGEST_JUMP)

    def _stretch(self, best: int, peak: Peak) -> int | None:
        """Near the top, under a compiler that recomputes to fit. Peaks stay flat there, so only a failure tells."""
        bound = self._bound
        if self._is_close(best, bound, _ELASTIC_TOLERANCE):
            return None
        plain = min(self._safe(size, one) for size, one in self.ran.items() if one and one.is_large)
        probe = max(plain, best) * _PROBE
        has_recomputed = best > plain and peak.bytes < peak.capacity * _FULL
        if not self._failed:
            # Far above, the compiler recomputes all that it can, so the failed request shows the least a row can cost.
            aim = best * 2 if has_recomputed else probe
        else:
            halfway = math.sqrt(best * (bound + 1))
            aim = bound * _ELASTIC_AIM if self._failures == 1 and bound < self._failed - 1 else halfway
            if best <= plain:
                aim = probe if probe < aim else max(min(aim, plain), halfway)
        return min(max(_rounded(int(aim)), best + 1), bound)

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
