"""The cause rules: pure functions of the figures, each of which returns its arithmetic."""

from collections.abc import Callable
from typing import NamedTuple

from memkit.diagnosis.figures import CONTEXT_ALLOWANCE, Figures
from memkit.diagnosis.scene import Scene
from memkit.model import Cause, Failure
from memkit.model import format_size as size
from memkit.model._sizes import GIB, MIB

# Above the largest accelerator on sale, for messages that state no capacity.
LARGER_THAN_ANY_DEVICE = 512 * GIB
# Below this share of a device, others are the usual desktop or stray contexts, and evicting them buys little.
LARGE_SHARE = 0.15
# Libraries such as NCCL hold a few GiB beside the pool, so an unnamed holder in the process must be larger still.
LARGE_UNNAMED_SHARE = 0.25
# Every busy pool has a few per cent of slack that no setting recovers.
SIZEABLE_SLACK = 0.10
# Pools grow in segments of up to 20 MiB, and the driver keeps a little back.
GROWTH_ALLOWANCE = 64 * MIB
# With less than this free, a device is simply full, however its free part is cut up.
NEARLY_FULL = 256 * MIB

_NO_SCENE = Scene()


class Verdict(NamedTuple):
    cause: Cause
    measured: bool
    reason: str
    """Completes "GPU 0 is out of memory: ..."."""
    evidence: tuple[str, ...] = ()


def judge(failure: Failure, scene: Scene = _NO_SCENE) -> list[Verdict]:
    """Every cause that holds, the one with the cheapest sufficient cure first. There is always one."""
    figures = Figures(failure, scene)
    if failure.memory in ("host", "pinned", "shared"):
        return [verdict for rule in (_leak, _host) if (verdict := rule(figures))]
    return [verdict for rule in _DEVICE_RULES if (verdict := rule(figures))] or [_working_set(figures)]


def _host(f: Figures) -> Verdict:
    asked = "" if f.request is None else f" for {size(f.request)}"
    if f.failure.memory == "shared":
        return Verdict("shared_memory", True, f"/dev/shm had no room{asked}")
    if f.failure.memory == "pinned":
        evidence = "Copies to and from a GPU pass through page-locked RAM, so a larger card does not help."
        return Verdict("host_memory", True, f"there was no page-locked RAM{asked}", (evidence,))
    limit = f" within its limit of {size(f.pool.limit_bytes)}" if f.pool.limit_bytes else ""
    return Verdict("host_memory", True, f"the process could not get RAM{asked}{limit}")


def _oversized(f: Figures) -> Verdict | None:
    if f.request is None:
        return None
    if f.total and f.request > f.total:
        reason = f"one request of {size(f.request)} exceeds the whole device, {size(f.total)}"
        return Verdict("oversized_request", True, reason, ("Freeing memory cannot help: the tensor must shrink.",))
    if not f.total and f.ceiling and f.request > f.ceiling:
        reason = f"one request of {size(f.request)} exceeds all that the allocator may use, {size(f.ceiling)}"
        return Verdict("oversized_request", False, reason, ("That ceiling is presumably most of the device.",))
    if f.request > LARGER_THAN_ANY_DEVICE:
        return Verdict("oversized_request", False, f"one request of {size(f.request)} is more than any device holds")
    return None


def _leak(f: Figures) -> Verdict | None:
    growth = f.scene.growth
    if not growth or not growth.is_leak:
        return None
    leaked = growth.bytes_per_step * growth.steps
    if leaked < max(f.missing or 0, (f.live or 0) // 100):
        return None  # too slow to be the reason
    holder = f", held by {growth.holders[0].label}" if growth.holders else ""
    reason = f"live memory grew by {size(growth.bytes_per_step)} every step{holder}"
    return Verdict("leak", True, reason, (f"That came to {size(leaked)} over {growth.steps} steps.",))


def _limit(f: Figures) -> Verdict | None:
    kind = f.pool.limit_kind
    if kind and (kind != "pool" or f.pool.limit_bytes is None):
        what = {"workspace": "a workspace", "allocation": "one allocation", "pool": "the pool"}[kind]
        return Verdict("limit", True, f"a cap{f' of {size(f.cap)}' if f.cap else ''} on {what} stopped it")
    if f.cap is None:
        return None
    has_room = f.fits_with(0)
    if f.request is None and f.free is not None:
        has_room = f.free > max(NEARLY_FULL, f.cap - (f.held or f.cap))
    if not f.passes(f.cap) or not has_room:
        return None
    reason = f"it reached its cap of {size(f.cap)}"
    if f.total:
        reason += f", on a device of {size(f.total)}" + ("" if f.free is None else f" with {size(f.free)} free")
    evidence = []
    if f.held is not None and f.request is not None:
        held = f.live if f.live is not None and f.passes(f.cap, compacted=True) else f.held
        evidence.append(f"{size(held)} held plus {size(f.request)} requested passes the cap.")
    if f.scene.budget_bytes and f.scene.budget_bytes > f.cap * 1.01:
        evidence.append(f"The cap is this framework's share of a budget of {size(f.scene.budget_bytes)}.")
    return Verdict("limit", f.free is not None, reason, tuple(evidence))


def _contradiction(f: Figures) -> Verdict | None:
    if f.request is None or f.free is None or f.held is None or f.failure.outside_allocator:
        return None
    if f.free < f.request + GROWTH_ALLOWANCE or f.passes(f.cap) or f.passes(f.ceiling):
        return None
    evidence = (
        "The figures do not explain it. Another process may have held the memory for a moment, or the driver refused "
        "for a reason of its own: on Windows and WSL, a lack of RAM or paging file."
    )
    return Verdict("unknown", False, f"{size(f.request)} was refused although {size(f.free)} is free", (evidence,))


def _fragmentation(f: Figures) -> Verdict | None:
    if f.request is None:
        return None
    largest = f.pool.largest_free_bytes
    if f.live is None and largest is not None and f.free is not None:
        unused, measured, sizeable = f.free, True, f.free > NEARLY_FULL
    elif f.live is not None and (pool := f.pool.reserved_bytes or (f.ceiling and f.capacity)):
        unused, measured = pool - f.live, f.unused is not None and not f.pool.reserved_is_inferred
        spilled = f.total is not None and pool > f.total
        sizeable = not spilled and unused >= SIZEABLE_SLACK * (f.cap or f.total or pool)
    else:
        return None
    # Unused pieces that could be given back would add to what is free.
    usable = unused if f.live is None or f.capacity is None else max(unused, f.capacity - f.live)
    if usable < f.request or not sizeable or (largest or 0) >= f.request:
        return None
    hole = "" if largest is None else f" (the largest is {size(largest)})"
    reason = f"{size(unused)} of its pool is unused, but in pieces that cannot serve {size(f.request)}{hole}"
    return Verdict("fragmentation", measured, reason)


def _other_framework(f: Figures) -> Verdict | None:
    if not f.total or f.passes(f.cap, compacted=True):
        return None
    if f.neighbours >= max(LARGE_SHARE * f.total, f.listed_others) and f.fits_with(f.neighbours):
        names = " and ".join(f.scene.neighbours)
        reason = f"{names}, in this same process, holds about {size(f.neighbours)} of its {size(f.total)}"
        return Verdict("other_framework", True, reason, _need(f, names))
    beside = 0 if f.own_bytes is None or f.held is None else f.own_bytes - f.held
    if not f.neighbours and beside - CONTEXT_ALLOWANCE >= LARGE_UNNAMED_SHARE * f.total and f.fits_with(beside):
        reason = f"something else in this process, such as another framework, holds {size(beside)} outside the pool"
        return Verdict("other_framework", False, reason, _need(f, "it"))
    return None


def _other_process(f: Figures) -> Verdict | None:
    others = max(f.listed_others, f.unlisted_others)
    if not f.total or others < LARGE_SHARE * f.total or not f.fits_with(others) or f.passes(f.cap, compacted=True):
        return None
    if f.listed_others < others / 2:
        evidence = "That is what is neither free nor this job's own. The holder is not named, and could be in this job."
        reason = f"others hold about {size(others)} of its {size(f.total)}"
        return Verdict("other_process", False, reason, (evidence, *_need(f, "them")))
    listed = sorted((one for one in f.failure.processes if one.own is False), key=lambda one: -(one.bytes or 0))
    evidence = "The largest: " + "; ".join(map(str, listed[:3])) + "."
    reason = f"other processes hold {size(f.listed_others)} of its {size(f.total)}"
    return Verdict("other_process", True, reason, (evidence, *_need(f, "them")))


def _need(f: Figures, without: str) -> tuple[str, ...]:
    return () if f.need is None else (f"This job needs {size(f.need)} so far, which fits without {without}.",)


def _outside(f: Figures) -> Verdict | None:
    if not f.failure.outside_allocator:
        return None
    evidence = "Contexts, cuBLAS, cuDNN and NCCL need free memory of their own, and cannot use a framework's cache."
    return Verdict("outside_allocator", True, "the driver or a library found no room outside the pool", (evidence,))


def _working_set(f: Figures) -> Verdict:
    if f.live is None or f.capacity is None:
        pool = f"The pool held {size(f.held)}. " if f.held else ""
        evidence = (
            f"{pool}The message lacks the figures that would rule out other causes, so the usual one is presumed."
        )
        return Verdict("working_set", False, "what the job holds at once does not fit", (evidence,))
    if f.request is None:
        return Verdict("working_set", False, f"live tensors took {size(f.live)} of the {size(f.capacity)} to be had")
    if f.missing:
        outcome, evidence = (
            "do not fit in",
            f"At least {size(f.missing)} is missing; the rest of the step may need more.",
        )
    else:
        spare = size(f.capacity - f.live - f.request)
        outcome, evidence = "nearly fill", f"That leaves {spare} on paper, but every pool has slack in unusable pieces."
    spill = ("More is allocated than the device has: the driver is lending RAM, as it does on Windows and WSL.",)
    reason = f"{size(f.live)} of live tensors plus {size(f.request)} {outcome} {size(f.capacity)}"
    return Verdict("working_set", True, reason, (evidence, *(spill if f.total and f.live > f.total else ())))


def _unless_contradicted(rule: Callable[[Figures], Verdict | None]) -> Callable[[Figures], Verdict | None]:
    return lambda figures: None if _contradiction(figures) else rule(figures)


_DEVICE_RULES = (
    _oversized,
    _leak,
    _limit,
    _contradiction,
    *map(_unless_contradicted, (_fragmentation, _other_framework, _other_process)),
    _outside,
)
