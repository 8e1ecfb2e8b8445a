"""Passes on to the child each signal that was meant for it and has not reached it already.

The child shares this process's group, so the terminal and job control need no help, and a signal to the group reaches
it directly. No system call tells whether a signal was sent to the group, so a witness in the group is asked whether
it got the signal too.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
# Slurm, systemd and pkill signal a job's processes one after another. This is the time they get to reach the witness.
_SENDER_SECONDS = 0.05
# A witness that stays silent for this long has been stopped, and the signal is passed on without its word.
_ANSWER_SECONDS = 5
# Asked a signal's number, it answers whether that signal came in the last two seconds, and forgets it.
_WITNESS = """
import _signal as signal, os, sys, time
came, numbers = {}, list(map(int, sys.argv[1].split()))
for number in numbers:
    signal.signal(number, lambda number, frame: came.update({number: time.monotonic()}))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
while asked := os.read(0, 1):
    os.write(1, bytes([asked[0] in came and time.monotonic() - came.pop(asked[0]) < 2]))
"""


class Forwarder:
    """Takes over this process's signals until ``close``. Make it in the main thread, before the child."""

    def __init__(self, command: Sequence[str]) -> None:
        self._numbers = {getattr(signal, name) for name in _PASSED_ON}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        # With the command among its arguments, it is also hit by "pkill -f train.py", as the launcher and the job are.
        arguments = [sys.executable, "-IS", "-c", _WITNESS, " ".join(str(int(n)) for n in self._numbers), *command]
        pipe = subprocess.PIPE
        self._witness = subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0)
        self._arrivals, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        self._handlers = {number: signal.getsignal(number) for number in (*self._numbers, signal.SIGCHLD)}

    def restore(self) -> None:
        """Treat signals as this process did at first. The child does so before it starts the command."""
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def listen(self) -> None:
        for number in self._handlers:
            signal.signal(number, lambda number, frame: None)
        signal.set_wakeup_fd(self._bell, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def forward(self, child: "subprocess.Popen[bytes]", seconds: float) -> None:
        """Wait until a signal comes, the child ends or the time is over."""
        numbers = self._arrived(seconds)
        if not numbers:
            return
        time.sleep(_SENDER_SECONDS)
        for number in dict.fromkeys(numbers + self._arrived(0)):
            with suppress(ProcessLookupError):
                if not self._was_witnessed(number) or os.getpgid(child.pid) != os.getpgrp():
                    child.send_signal(number)

    def _arrived(self, seconds: float) -> list[int]:
        if not select.select([self._arrivals], [], [], seconds)[0]:
            return []
        return [number for number in os.read(self._arrivals, 1 << 16) if number in self._numbers]

    def _was_witnessed(self, number: int) -> bool:
        assert self._witness.stdin and self._witness.stdout
        with suppress(OSError):
            self._witness.stdin.write(bytes([number]))
            if select.select([self._witness.stdout], [], [], _ANSWER_SECONDS)[0]:
                return bool(self._witness.stdout.read(1) == b"\1")
        self._witness.kill()  # or its late answer would be taken for the next one
        return False

    def close(self) -> None:
        """Signals stay ignored, so that a second Ctrl-C or SIGTERM does not cut off the diagnosis and the report."""
        signal.set_wakeup_fd(-1)
        with self._witness:
            self._witness.kill()
        os.close(self._arrivals)
        os.close(self._bell)
