"""``limit``."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from attrs import evolve

from memkit.limits.budget import make_budget
from memkit.limits.coordinator import coordinator
from memkit.machine.visibility import visibility
from memkit.model import Limits, format_size
from memkit.plugins._pools import reported_pools
from memkit.plugins._registry import registry, warn

_LOOSENED = "This call of memkit.limit replaces the lower cap that memkit run had set."


def limit(
    fraction: float | Mapping[int, float] | None = None,
    *,
    max_memory: int | str | Mapping[int, int | str] | None = None,
    devices: Iterable[int] | None = None,
    shares: Mapping[str, float] | None = None,
    grow: bool = True,
) -> Limits:
    """Cap the GPU memory of all frameworks in this process together. Each call replaces the one before.

    :param fraction: The part of each device's total memory, or a mapping by device number.
    :param max_memory: Bytes, or text such as ``"6GiB"``, or a mapping by device number.
    :param devices: The GPUs to keep visible, counted among those visible before the first call.
    :param shares: Weights by framework. A weight of 0 keeps that framework on the CPU.
    :param grow: Take memory as needed. If false, a framework that can reserve its share does so.
    :raises LimitError: If an argument is wrong or the cap can no longer be set. Nothing is changed then.
    """
    names = [claim.name for claim in coordinator().claims()]
    limits = coordinator().set_budget(make_budget(fraction, max_memory, devices, shares, grow, names))
    if imposed := coordinator().imposed:
        for card in visibility().current():
            was, now = imposed.on(None, card.total_bytes), coordinator().budget_on(card)
            if was is not None and (now is None or now > was):
                warn(_LOOSENED)
                break
    broken = [f"The backend {one.name!r} did not load, so it caps nothing: {one.error}" for one in registry().broken]
    caveats = [*broken, *_already_passed()]
    for sentence in caveats:
        warn(sentence)
    return evolve(limits, notes=(*limits.notes, *caveats))


def impose(**arguments: Any) -> None:
    """``limit`` on behalf of ``memkit run``. A later call that loosens this cap gives a warning."""
    limit(**arguments)
    coordinator().mark_as_imposed()


def _already_passed() -> Iterator[str]:
    for index, pools in reported_pools().items():
        for name, pool in pools.items():
            cap = coordinator().cap_of(name, index)
            if cap is not None and (pool.reserved_bytes or 0) > cap:
                yield (
                    f"{name} already holds {format_size(pool.reserved_bytes or 0)} on GPU {index}, above its cap of "
                    f"{format_size(cap)}. Its pool cannot grow, but shrinks only when you delete tensors and call "
                    "memkit.release()."
                )
