"""What the launcher looks out for while the command runs."""

from contextlib import suppress

from memkit.machine import cuda, nvml
from memkit.processes.messages import Mailbox
from memkit.render.terminal import complain


class Monitor:
    def __init__(self, mailbox: Mailbox, expects_caps: bool) -> None:
        self._mailbox, self._expects_caps = mailbox, expects_caps
        self._told: set[int] = set()

    def look(self, pid: int) -> None:
        import psutil

        if not self._expects_caps:
            return
        on_gpu = {pid for card in cuda.current_cards() for pid in nvml.processes(card)}
        entered = self._mailbox.senders("started")
        with suppress(psutil.Error):
            for member in (root := psutil.Process(pid), *root.children(recursive=True)):
                # A forked worker has its parent's cap, and its parent's command line.
                if member.pid in on_gpu - self._told and not any(
                    one.pid in entered for one in (member, *member.parents()) if one.cmdline() == member.cmdline()
                ):
                    self._told.add(member.pid)
                    complain(
                        f"process {member.pid} ({member.name()}) is on the GPU without a cap: memkit is not in it."
                    )
