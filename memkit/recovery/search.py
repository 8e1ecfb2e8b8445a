"""``find_batch_size``."""

import numbers
import sys
from collections.abc import Callable

from memkit.causes.figures import capacity
from memkit.inspection.usage import device_usage
from memkit.model import format_size
from memkit.plugins import GuardsTrials, ResetsPeaks
from memkit.plugins._pools import reported_pools
from memkit.plugins._registry import active, guarded, warn
from memkit.recovery import attempts
from memkit.recovery.estimate import Estimator, Peak

_START = 8
# Ends the search for a trial that ignores its size.
_LARGEST = 1 << 31
# A size this close below the margin's target is not worth another trial.
_NEAR_ENOUGH = 0.98


def find_batch_size(
    trial: Callable[[int], object], *, start: int | None = None, maximum: int | None = None, margin: float = 0.05
) -> int:
    """Return the largest batch size that fits, less a margin. The size returned has run.

    :param trial: Runs one whole step at the given size, the optimizer's included.
    :param start: The first size to try.
    :param maximum: The largest size worth having. If it fits, it is returned as it is.
    :param margin: The part to leave spare for later, larger or more fragmented steps.
    """
    _check(trial, start, maximum, margin)
    estimator = Estimator(int(maximum or _LARGEST))
    size: int | None = int(min(start or _START, maximum or _LARGEST))
    while True:
        while size is not None:
            _try(trial, size, estimator)
            size = estimator.next_size()
        best = estimator.best
        if best == _LARGEST != maximum:
            warn(f"Even a batch of {best} fits, so the trial does not grow with its size. Pass maximum=len(data).")
        target = best if best == maximum else max(int(best * (1 - margin)), 1)
        near = [ran for ran in estimator.ran if target * _NEAR_ENOUGH <= ran <= target]
        if near or _try(trial, target, estimator):
            return max(near, default=target)
        size = estimator.next_size()  # peaks need not rise with the size


def _check(trial: object, start: object, maximum: object, margin: object) -> None:
    if not callable(trial):
        raise TypeError(f"trial must be a function that takes a batch size, not {type(trial).__name__}")
    for name, value in {"start": start, "maximum": maximum}.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1):
            raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
    if isinstance(margin, bool) or not isinstance(margin, numbers.Real) or not 0 <= float(margin) < 1:
        raise ValueError(f"margin must be at least 0 and below 1, such as 0.05, not {margin!r}")


def _try(trial: Callable[[int], object], size: int, estimator: Estimator) -> bool:
    attempts.free_memory()
    for backend, meter in active(ResetsPeaks):
        with guarded(backend.name, "reset its peaks"):
            meter.reset_peaks()
    repairs = {}
    for backend, guardian in active(GuardsTrials):
        with guarded(backend.name, "guard a trial"):
            repairs[backend.name] = guardian.guard_trial()
    try:
        trial(size)
    except Exception as error:
        failure = attempts.curable(error)
        if not failure:
            raise
        # An optimizer that fails while it makes its state is left half built, and fails differently next time.
        if size == 1 or (failure.stage == "optimizer" and not estimator.best):
            what = "Even a batch of 1" if size == 1 else f"At a batch of {size}, the optimizer's state"
            attempts.add_diagnosis(error, f"{what} does not fit.")
            raise
        compiled = estimator.fitting_part(failure.requested_bytes if failure.memory == "device" else None, _measure())
        estimator.failed(size, min(attempts.fitting_part(failure), compiled))
        attempts.drop(error)
    else:
        peak = estimator.ran[size] = _measure()
        taken = f", with a peak of {format_size(peak.bytes)} of {format_size(peak.capacity)}" if peak else ""
        print(f"memkit: a batch of {size} fits{taken}", file=sys.stderr)
        return True
    attempts.free_memory()
    for name, repair in repairs.items():
        with guarded(name, "repair a model"):
            repair()
    print(f"memkit: a batch of {size} does not fit", file=sys.stderr)
    if known := estimator.ran.get(estimator.best):
        _warn_if_still_held(known)
    return False


def _warn_if_still_held(known: Peak) -> None:
    pools = [pool for found in reported_pools().values() for pool in found.values()]
    live = max((pool.allocated_bytes or 0 for pool in pools), default=0)
    if live - known.resting > (known.capacity - known.resting) / 4:
        warn(
            f"The failed trial left {format_size(live - known.resting)} in use, so the search will come out too low. "
            "Keep the trial's tensors in local variables. If they are, the framework lost that memory: restart."
        )


def _measure() -> Peak | None:
    peaks = [
        Peak(pool.peak_bytes, room, pool.allocated_bytes, "recomputes" in pool.settings)
        for card in device_usage()
        for pool in card.allocators.values()
        if pool.peak_bytes and pool.allocated_bytes is not None and pool.peak_bytes > pool.allocated_bytes
        if (room := capacity(pool, card.device))
    ]
    return max(peaks, key=lambda peak: peak.bytes / peak.capacity, default=None)
