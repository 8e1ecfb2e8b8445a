"""``release``: gets memory back after a failure, without a restart."""

import gc
import sys

from memkit.inspection.holders import census, holders
from memkit.model import Device, Release
from memkit.plugins import imported
from memkit.plugins._pools import release_caches, reported_pools
from memkit.reading import exceptions

_LAST_ERROR = ("last_exc", "last_value", "last_traceback", "last_type")


def release() -> Release:
    """Free what the last failure's dead frames, garbage cycles and caches still hold, and say what holds the rest.

    Variables of yours are left alone. Post-mortem debugging of that failure is no longer possible afterwards.
    """
    before = _totals()
    _forget_last_errors()
    gc.collect()
    notes = release_caches()
    after = _totals()
    freed, returned = (
        None if old is None or new is None else max(old - new, 0) for old, new in zip(before, after, strict=True)
    )
    held = [
        holder
        for index, pools in reported_pools().items()
        for holder in holders(
            census(Device(kind="gpu", index=index)), sum(p.allocated_bytes or 0 for p in pools.values())
        )
    ]
    if before[0] is None:
        notes.append("No framework reports memory on a GPU. Dead frames and garbage cycles were cleared.")
    held.sort(key=lambda holder: -holder.bytes)
    return Release(
        freed_bytes=freed, returned_bytes=returned, live_bytes=after[0], holders=tuple(held), notes=tuple(notes)
    )


def _totals() -> tuple[int | None, int | None]:
    pools = [pool for found in reported_pools().values() for pool in found.values()]
    live = [pool.allocated_bytes for pool in pools if pool.allocated_bytes is not None]
    return sum(live) if live else None, sum(pool.reserved_bytes or 0 for pool in pools) if pools else None


def _forget_last_errors() -> None:
    errors = [sys.exc_info()[1], *(vars(sys).pop(name, None) for name in _LAST_ERROR)]
    if (ipython := imported("IPython")) and (shell := ipython.get_ipython()):
        errors.append(getattr(shell.last_execution_result, "error_in_exec", None))
        shell.InteractiveTB.tb = None
    for error in errors:
        if isinstance(error, BaseException):
            exceptions.clear_frames(error)
