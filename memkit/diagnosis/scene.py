"""What is known about a failure beyond its message."""

from collections.abc import Mapping

from attrs import field, frozen

from memkit.model import Allocator, Device, Growth, Holder


@frozen(kw_only=True)
class Scene:
    neighbours: Mapping[str, Allocator] = field(factory=dict)
    """The other frameworks' pools on the same device."""
    other_devices: tuple[Device, ...] = ()
    """Numbered as ``limit`` counts them."""
    budget_bytes: int | None = None
    """What ``limit`` allows the whole process on the device."""
    holders: tuple[Holder, ...] = ()
    progress: float | None = None
    """Roughly how much of the model the failed pass had gone through."""
    growth: Growth | None = None
    notes: tuple[str, ...] = ()
