"""What a call of ``limit`` really did."""

from typing import Literal

from attrs import frozen

from memkit.model._sizes import format_size
from memkit.model._text import page, wrapped
from memkit.model._value import Value


@frozen(kw_only=True)
class Cap(Value):
    """One framework's cap on one device."""

    framework: str
    device: int
    """Counted among the GPUs that were visible before the first call of ``limit``."""
    bytes: int | None
    """``None`` is no cap. A pending cap can still shrink when another framework takes its share."""
    state: Literal["applied", "pending", "off_device"]
    knobs: tuple[str, ...] = ()
    """The framework's own settings that were changed."""

    def __str__(self) -> str:
        size = "no cap" if self.bytes is None else format_size(self.bytes)
        states = {"applied": size, "pending": f"{size} at most, once it starts", "off_device": "kept off the device"}
        knobs = f" ({'; '.join(self.knobs)})" if self.knobs else ""
        return f"{self.framework} on device {self.device}: {states[self.state]}{knobs}"


@frozen(kw_only=True)
class Limits(Value):
    """The caps as they stood when ``limit`` returned."""

    caps: tuple[Cap, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return page([*map(str, self.caps), *(line for note in self.notes for line in wrapped(note, ""))])
