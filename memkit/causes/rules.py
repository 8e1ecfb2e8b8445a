"""The cause rules: pure functions of the figures, each of which returns its arithmetic."""

from collections.abc import Callable
from typing import NamedTuple

from memkit.causes.figures import CONTEXT_ALLOWANCE, Figures
from memkit.causes.live_facts import LiveFacts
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

_NO_LIVE_FACTS = LiveFacts()


class MatchedCause(NamedTuple):
    cause: Cause
    measured: bool
    reason: str
    """Completes "GPU 0 is out of memory: ..."."""
    evidence: tuple[str, ...] = ()


def judge(failure: Failure, live_facts: LiveFacts = _NO_LIVE_FACTS) -> list[MatchedCause]:
    """Every cause that holds, the one with the cheapest sufficient cure first. There is always one."""
    figures = Figures(failure, live_facts)
    if failure.memory in ("host", "pinned", "shared"):
        return [matched for rule in (_leak, _host) if (matched := rule(figures))]
    return [matched for rule in _DEVICE_RULES if (matched := rule(figures))] or [_working_set(figures)]


def _host(figures: Figures) -> MatchedCause:
    asked = "" if figures.request is None else f" for {size(figures.request)}"
    if figures.failure.memory == "shared":
        return MatchedCause("shared_memory", True, f"/dev/shm had no room{asked}")
    if figures.failure.memory == "pinned":
        evidence = "Copies to and from a GPU pass through page-locked RAM, so a larger card does not help."
        return MatchedCause("host_memory", True, f"there was no page-locked RAM{asked}", (evidence,))
    limit = f" within its limit of {size(figures.pool.limit_bytes)}" if figures.pool.limit_bytes else ""
    return MatchedCause("host_memory", True, f"the process could not get RAM{asked}{limit}")


def _oversized(figures: Figures) -> MatchedCause | None:
    if figures.request is None:
        return None
    if figures.total and figures.request > figures.total:
        reason = f"one request of {size(figures.request)} exceeds the whole device, {size(figures.total)}"
        return MatchedCause("oversized_request", True, reason, ("Freeing memory cannot help: the tensor must shrink.",))
    if not figures.total and figures.ceiling and figures.request > figures.ceiling:
        reason = (
            f"one request of {size(figures.request)} exceeds all that the allocator may use, {size(figures.ceiling)}"
        )
        return MatchedCause("oversized_request", False, reason, ("That ceiling is presumably most of the device.",))
    if figures.request > LARGER_THAN_ANY_DEVICE:
        return MatchedCause(
            "oversized_request", False, f"one request of {size(figures.request)} is more than any device holds"
        )
    return None


def _leak(figures: Figures) -> MatchedCause | None:
    growth = figures.live_facts.growth
    if not growth or not growth.is_leak:
        return None
    leaked = growth.bytes_per_step * growth.steps
    if leaked < max(figures.missing or 0, (figures.live or 0) // 100):
        return None  # too slow to be the reason
    holder = f", held by {growth.holders[0].label}" if growth.holders else ""
    reason = f"live memory grew by {size(growth.bytes_per_step)} every step{holder}"
    return MatchedCause("leak", True, reason, (f"That came to {size(leaked)} over {growth.steps} steps.",))


def _limit(figures: Figures) -> MatchedCause | None:
    kind = figures.pool.limit_kind
    if kind and (kind != "pool" or figures.pool.limit_bytes is None):
        what = {"workspace": "a workspace", "allocation": "one allocation", "pool": "the pool"}[kind]
        return MatchedCause(
            "limit", True, f"a cap{f' of {size(figures.cap)}' if figures.cap else ''} on {what} stopped it"
        )
    if figures.cap is None:
        return None
    has_room = figures.fits_with(0)
    if figures.request is None and figures.free is not None:
        has_room = figures.free > max(NEARLY_FULL, figures.cap - (figures.held or figures.cap))
    if not figures.exceeds(figures.cap) or not has_room:
        return None
    reason = f"it reached its cap of {size(figures.cap)}"
    if figures.total:
        reason += f", on a device of {size(figures.total)}" + (
            "" if figures.free is None else f" with {size(figures.free)} free"
        )
    evidence = []
    if figures.held is not None and figures.request is not None:
        held = (
            figures.live if figures.live is not None and figures.exceeds(figures.cap, compacted=True) else figures.held
        )
        evidence.append(f"{size(held)} held plus {size(figures.request)} requested passes the cap.")
    if figures.live_facts.budget_bytes and figures.live_facts.budget_bytes > figures.cap * 1.01:
        evidence.append(f"The cap is this framework's share of a budget of {size(figures.live_facts.budget_bytes)}.")
    return MatchedCause("limit", figures.free is not None, reason, tuple(evidence))


def _contradiction(figures: Figures) -> MatchedCause | None:
    if figures.request is None or figures.free is None or figures.held is None or figures.failure.outside_allocator:
        return None
    if (
        figures.free < figures.request + GROWTH_ALLOWANCE
        or figures.exceeds(figures.cap)
        or figures.exceeds(figures.ceiling)
    ):
        return None
    evidence = (
        "The figures do not explain it. Another process may have held the memory for a moment, or the driver refused "
        "for a reason of its own: on Windows and WSL, a lack of RAM or paging file."
    )
    return MatchedCause(
        "unknown", False, f"{size(figures.request)} was refused although {size(figures.free)} is free", (evidence,)
    )


def _fragmentation(figures: Figures) -> MatchedCause | None:
    if figures.request is None:
        return None
    largest = figures.pool.largest_free_bytes
    if figures.live is None and largest is not None and figures.free is not None:
        unused, measured, sizeable = figures.free, True, figures.free > NEARLY_FULL
    elif figures.live is not None and (pool := figures.pool.reserved_bytes or (figures.ceiling and figures.capacity)):
        unused, measured = pool - figures.live, figures.unused is not None and not figures.pool.reserved_is_inferred
        spilled = figures.total is not None and pool > figures.total
        sizeable = not spilled and unused >= SIZEABLE_SLACK * (figures.cap or figures.total or pool)
    else:
        return None
    # Unused pieces that could be given back would add to what is free.
    usable = (
        unused if figures.live is None or figures.capacity is None else max(unused, figures.capacity - figures.live)
    )
    if usable < figures.request or not sizeable or (largest or 0) >= figures.request:
        return None
    hole = "" if largest is None else f" (the largest is {size(largest)})"
    reason = f"{size(unused)} of its pool is unused, but in pieces that cannot serve {size(figures.request)}{hole}"
    return MatchedCause("fragmentation", measured, reason)


def _other_framework(figures: Figures) -> MatchedCause | None:
    if not figures.total or figures.exceeds(figures.cap, compacted=True):
        return None
    if figures.neighbours >= max(LARGE_SHARE * figures.total, figures.listed_others) and figures.fits_with(
        figures.neighbours
    ):
        names = " and ".join(figures.live_facts.neighbours)
        reason = f"{names}, in this same process, holds about {size(figures.neighbours)} of its {size(figures.total)}"
        return MatchedCause("other_framework", True, reason, _need(figures, names))
    beside = 0 if figures.own_bytes is None or figures.held is None else figures.own_bytes - figures.held
    if (
        not figures.neighbours
        and beside - CONTEXT_ALLOWANCE >= LARGE_UNNAMED_SHARE * figures.total
        and figures.fits_with(beside)
    ):
        reason = f"something else in this process, such as another framework, holds {size(beside)} outside the pool"
        return MatchedCause("other_framework", False, reason, _need(figures, "it"))
    return None


def _other_process(figures: Figures) -> MatchedCause | None:
    others = max(figures.listed_others, figures.unlisted_others)
    if (
        not figures.total
        or others < LARGE_SHARE * figures.total
        or not figures.fits_with(others)
        or figures.exceeds(figures.cap, compacted=True)
    ):
        return None
    if figures.listed_others < others / 2:
        evidence = "That is what is neither free nor this job's own. The holder is not named, and could be in this job."
        reason = f"others hold about {size(others)} of its {size(figures.total)}"
        return MatchedCause("other_process", False, reason, (evidence, *_need(figures, "them")))
    listed = sorted((one for one in figures.failure.processes if one.own is False), key=lambda one: -(one.bytes or 0))
    evidence = "The largest: " + "; ".join(map(str, listed[:3])) + "."
    reason = f"other processes hold {size(figures.listed_others)} of its {size(figures.total)}"
    return MatchedCause("other_process", True, reason, (evidence, *_need(figures, "them")))


def _need(figures: Figures, without: str) -> tuple[str, ...]:
    return (
        () if figures.need is None else (f"This job needs {size(figures.need)} so far, which fits without {without}.",)
    )


def _outside(figures: Figures) -> MatchedCause | None:
    if not figures.failure.outside_allocator:
        return None
    evidence = "Contexts, cuBLAS, cuDNN and NCCL need free memory of their own, and cannot use a framework's cache."
    return MatchedCause(
        "outside_allocator", True, "the driver or a library found no room outside the pool", (evidence,)
    )


def _working_set(figures: Figures) -> MatchedCause:
    if figures.live is None or figures.capacity is None:
        pool = f"The pool held {size(figures.held)}. " if figures.held else ""
        evidence = (
            f"{pool}The message lacks the figures that would rule out other causes, so the usual one is presumed."
        )
        return MatchedCause("working_set", False, "what the job holds at once does not fit", (evidence,))
    if figures.request is None:
        return MatchedCause(
            "working_set", False, f"live tensors took {size(figures.live)} of the {size(figures.capacity)} to be had"
        )
    if figures.missing:
        outcome, evidence = (
            "do not fit in",
            f"At least {size(figures.missing)} is missing; the rest of the step may need more.",
        )
    else:
        spare = size(figures.capacity - figures.live - figures.request)
        outcome, evidence = "nearly fill", f"That leaves {spare} on paper, but every pool has slack in unusable pieces."
    spill = ("More is allocated than the device has: the driver is lending RAM, as it does on Windows and WSL.",)
    reason = f"{size(figures.live)} of live tensors plus {size(figures.request)} {outcome} {size(figures.capacity)}"
    return MatchedCause(
        "working_set", True, reason, (evidence, *(spill if figures.total and figures.live > figures.total else ()))
    )


def _unless_contradicted(rule: Callable[[Figures], MatchedCause | None]) -> Callable[[Figures], MatchedCause | None]:
    return lambda figures: None if _contradiction(figures) else rule(figures)


_DEVICE_RULES = (
    _oversized,
    _leak,
    _limit,
    _contradiction,
    *map(_unless_contradicted, (_fragmentation, _other_framework, _other_process)),
    _outside,
)
