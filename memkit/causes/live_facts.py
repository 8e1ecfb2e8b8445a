"""What is known about a failure beyond its message."""

from collections.abc import Mapping

from attrs import field, frozen

from memkit.model import Allocator, Device, Growth, Holder
from memkit.plugins import Frame


@frozen(kw_only=True)
class LiveFacts:
    neighbours: Mapping[str, Allocator] = field(factory=dict)
    """The other frameworks' pools on the same device."""
    other_devices: tuple[Device, ...] = ()
    """Numbered as ``limit`` counts them."""
    budget_bytes: int | None = None
    """What ``limit`` allows the whole process on the device."""
    launched: bool = False
    """Whether that budget comes from ``memkit run``."""
    beside_own_ranks: bool = False
    """Whether the launcher of this rank has another of its processes on the device."""
    holders: tuple[Holder, ...] = ()
    forward_passes: float | None = None
    """Roughly how many times the live graphs go through the model: 0.5 halfway through one forward pass."""
    growth: Growth | None = None
    frames: tuple[Frame, ...] = ()
    """The calls that led to the failure, with their variables."""
    notes: tuple[str, ...] = ()
