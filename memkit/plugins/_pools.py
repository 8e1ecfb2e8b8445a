"""The frameworks' pools, as their backends report them."""

import os
from collections.abc import Sequence

from attrs import evolve

from memkit.machine import nvml
from memkit.machine.nvml import Card
from memkit.model import Allocator, Device
from memkit.model._sizes import MIB
from memkit.plugins import Pool, Releases, ReportsUsage
from memkit.plugins._registry import active, expect, guarded

# Near the low end of what a CUDA context takes, so that an inferred pool errs on the large side.
_CONTEXT = 300 * MIB


def reported_pools() -> dict[int, dict[str, Allocator]]:
    """By device index and then by framework. Quick enough to call on every step."""
    found: dict[int, dict[str, Allocator]] = {}
    for backend, reporter in active(ReportsUsage):
        with guarded(backend.name, "report its usage"):
            for pool in reporter.report_usage():
                index = expect(expect(pool, Pool).device, Device).index or 0
                found.setdefault(index, {})[backend.name] = expect(pool.allocator, Allocator)
    return found


def measured_pools(cards: Sequence[Card]) -> list[dict[str, Allocator]]:
    """For each card, with the size of a pool that its framework does not tell inferred from NVML."""
    reported = reported_pools()
    return [_inferred(reported.get(index, {}), card) for index, card in enumerate(cards)]


def _inferred(pools: dict[str, Allocator], card: Card) -> dict[str, Allocator]:
    untold = [name for name, pool in pools.items() if pool.reserved_bytes is None]
    if len(untold) != 1 or (own := nvml.processes(card).get(os.getpid())) is None:
        return pools
    pool = pools[untold[0]]
    rest = own - _CONTEXT - sum(other.reserved_bytes or 0 for other in pools.values())
    reserved = max(min(rest, pool.limit_bytes or rest), pool.peak_bytes or 0, pool.allocated_bytes or 0)
    return pools | {untold[0]: evolve(pool, reserved_bytes=reserved, reserved_is_inferred=True)}


def release_caches() -> list[str]:
    """Have each framework give back what it can, and return what they say they cannot."""
    notes = []
    for backend, releaser in active(Releases):
        with guarded(backend.name, "release memory"):
            if note := expect(releaser.release(), str | None):
                notes.append(note)
    return notes
