"""The command as a child process whose signals, terminal and output behave as if no launcher were there."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1
# Enough for a traceback and a launcher's summary after it.
_LAST_WORDS = 1 << 17


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._signals = {getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)}
        self._relay = _Relay() if sys.platform != "win32" and not os.isatty(2) else None
        streams = self._relay.streams if self._relay else {}
        if sys.platform == "linux":
            import ctypes

            prctl = ctypes.CDLL(None).prctl
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals | {signal.SIGCHLD})

            def prepare() -> None:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be passed on

            self._process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare, **streams)
        else:
            self._process = subprocess.Popen(command, env=environment, close_fds=False, **streams)
            for number in self._signals:
                is_from_keyboard = number.name in ("SIGINT", "SIGQUIT")
                signal.signal(number, signal.SIG_IGN if is_from_keyboard else self._pass_on)
        self.pid = self._process.pid
        if self._relay:
            self._relay.start()

    def _pass_on(self, number: int, frame: object = None) -> None:
        self._process.send_signal(number)

    def wait(self, seconds: float) -> int | None:
        """The exit status, or ``None`` if the command still runs."""
        if sys.platform == "linux":
            received = signal.sigtimedwait(self._signals | {signal.SIGCHLD}, seconds)
            # What the keyboard sends reaches the command by itself.
            typed = received and received.si_code == _SI_KERNEL and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
            if received and received.si_signo != signal.SIGCHLD and not typed:
                self._pass_on(received.si_signo)
        else:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        status = self._process.poll()
        if status is not None and self._relay:
            self._relay.finish()
        return status

    def last_words(self) -> str | None:
        """The end of its standard error, or ``None`` where that went straight to a terminal."""
        return self._relay.tail.decode(errors="replace") if self._relay else None


class _Relay(threading.Thread):
    """Copies standard error byte for byte and keeps its end, since a native abort leaves no other trace."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.tail = b""
        self._source, self._sink = os.pipe()
        self._woken, self._wake = os.pipe()
        self._is_open = True
        # Two streams into one file stay one stream, or their order would change.
        names = ("stdout", "stderr") if os.path.sameopenfile(1, 2) else ("stderr",)
        self.streams: dict[str, Any] = dict.fromkeys(names, self._sink)

    def run(self) -> None:
        os.close(self._sink)
        deadline = None
        while self._is_open and (deadline is None or time.monotonic() < deadline):
            ready = select.select([self._source, self._woken], [], [])[0]
            if self._source not in ready:
                return
            self._copy()
            if self._woken in ready:  # the command has ended, and something that it left behind may write for ever
                deadline = deadline or time.monotonic() + 1

    def _copy(self) -> None:
        data = os.read(self._source, 1 << 16)
        self.tail = (self.tail + data)[-_LAST_WORDS:]
        self._is_open = bool(data)
        try:
            while data:
                select.select([], [2], [])
                data = data[os.write(2, data) :]
        except OSError:  # the reader has gone, which the command should find out as it would have
            self._is_open = False
        if not self._is_open:
            os.close(self._source)

    def finish(self) -> None:
        os.write(self._wake, b".")
        self.join()
        if self._is_open:  # background processes still write here, and must not be cut off
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            with suppress(OSError):
                subprocess.Popen(["cat"], stdin=self._source, stdout=2)
