"""The contract for moving a framework's memory to the host when a device is full.

The backend knows what can move and how to try an allocation again. memkit keeps the allowance of RAM, the tally, and
the words.
"""

from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from memkit.model import MemkitError, format_size

_NOT_WORTH_ASKING = 1 << 24

Cargo = Literal["saved", "optimizer"]
"""What autograd has saved for the backward pass, or an optimizer's state."""

Impasse = Literal["no_ram", "nothing_saved", "in_use", "holes", "unrepeatable", "compiled", "foreign_optimizer"]
"""Why a failure stood."""


class SpillLedger(Protocol):
    def borrow(self, size: int) -> Any:
        """A writable buffer of RAM, which counts until it is dropped, or ``None`` if there is none to spare."""

    def count_move(self, cargo: Cargo, size: int) -> None:
        """This many bytes have left a device."""

    def count_time(self, seconds: float) -> None:
        """Time went on making room or on bringing something back."""

    def count_shortage(self, room: int, rows: int | None) -> None:
        """Room was made in a pool of ``room`` bytes, during a pass over ``rows``."""

    def count_step(self, live: int) -> None:
        """An optimizer has ended a step, with this many bytes on the device that ran out."""

    def note_ceiling(self, size: int) -> None:
        """A pool now stops at this size, to leave room beside it. That is no cap that anybody chose."""

    def note_uncompiled(self) -> None:
        """A compiled graph did not fit, and runs operation by operation from now on."""

    def give_up(self, error: BaseException, impasse: Impasse) -> None:
        """This failure is about to reach the program."""


class Spiller(Protocol):
    def switch(self, is_on: bool) -> None:
        """For the whole process. What is on the host still comes back when it is off."""

    def paused(self) -> AbstractContextManager[object]:
        """A context in which this thread's allocations fail as they would without memkit."""


def require_ram(size: int, purpose: str) -> None:
    """Raise ``MemkitError`` unless the machine and the container can spare this many bytes."""
    from memkit.machine.host import spare_bytes  # psutil would slow every diagnosis

    if size > _NOT_WORTH_ASKING and size > (spare := spare_bytes()):
        raise MemkitError(f"{purpose}. That takes {format_size(size)} of RAM, and {format_size(spare)} can be spared.")
