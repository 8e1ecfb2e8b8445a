"""What memkit knows of a process that it started itself."""

from collections.abc import Sequence

from attrs import define

from memkit.machine.state import process_wide


@define
class Launch:
    command: Sequence[str] | None = None
    """What memkit was asked to run, without its secrets. It may start this process through others."""
    is_simulated: bool = False
    is_planning: bool = False


launch = process_wide(Launch)
