"""The last guard: compares each cap with what its framework itself reports."""

from collections.abc import Iterator

from memkit.limits.coordinator import coordinator
from memkit.machine.visibility import visibility
from memkit.model import Allocator, format_size
from memkit.model._sizes import MIB
from memkit.plugins._pools import reported_pools

# A framework may take its cap as a fraction, and round it to the driver's pages.
_ROUNDING = 2 * MIB


def breaches() -> list[str]:
    """A sentence for each pool that is above its cap, or free to be. The same breach gives the same sentence."""
    if coordinator().budget is None:
        return []
    return list(_sentences())


def _sentences() -> Iterator[str]:
    for index, pools in reported_pools().items():
        for name, pool in pools.items():
            cap = coordinator().cap_of(name, index)
            if cap is not None and (breach := _breach(pool, cap)):
                yield f"{name} on {visibility().device(index)} {breach}"


def _breach(pool: Allocator, cap: int) -> str | None:
    if (pool.limit_bytes or 0) > cap + _ROUNDING:
        limit = format_size(pool.limit_bytes or 0)
        return f"may take {limit}, above its cap of {format_size(cap)}: the cap does not hold."
    if max(pool.reserved_bytes or 0, pool.allocated_bytes or 0) > cap + _ROUNDING:
        return f"holds memory above its cap of {format_size(cap)}."
    return None
