"""``limit``."""

from collections.abc import Iterable, Mapping

from attrs import evolve

from memkit.limits.budget import make_budget
from memkit.limits.coordinator import coordinator
from memkit.model import Limits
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
    names = [claim.name for claim in coordinator.claims()]
    limits = coordinator.set_budget(make_budget(fraction, max_memory, devices, shares, grow, names))
    if imposed := coordinator.imposed:
        for card in coordinator.visibility.current():
            was, now = imposed.on(None, card.total_bytes), coordinator.budget_on(card)
            if was is not None and (now is None or now > was):
                warn(_LOOSENED)
                break
    broken = [f"The backend {one.name!r} did not load, so it caps nothing: {one.error}" for one in registry().broken]
    for sentence in broken:
        warn(sentence)
    return evolve(limits, notes=(*limits.notes, *broken))
