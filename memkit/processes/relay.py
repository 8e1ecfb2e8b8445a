"""Copies a child's standard error byte for byte and keeps its end, since a native abort leaves no other trace."""

import os
import select
import subprocess
import threading
import time
from typing import Any

# Enough for a traceback and a launcher's summary after it.
_LAST_WORDS = 1 << 17

# Waits until the relay has ended or was killed, and then copies in its place, so that no writer is cut off.
_SUCCESSOR = ["/bin/sh", "-c", "read line <&2; command -p cat"]


class Relay(threading.Thread):
    def __init__(self, destination: int, takes_stdout: bool) -> None:
        super().__init__(daemon=True)
        self.tail = b""
        self._destination = destination
        self._source, self._sink = os.pipe()
        self._woken, self._wake = os.pipe()
        self._is_open = True
        self.streams: dict[str, Any] = dict.fromkeys(("stdout", "stderr") if takes_stdout else ("stderr",), self._sink)
        held, self._holder = os.pipe()
        streams: dict[str, Any] = {"stdin": self._source, "stdout": self._destination, "stderr": held}
        self._successor = subprocess.Popen(_SUCCESSOR, start_new_session=True, **streams)
        os.close(held)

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
                select.select([], [self._destination], [])
                data = data[os.write(self._destination, data) :]
        except OSError:  # the reader has gone, which the command should find out as it would have
            self._is_open = False
        if not self._is_open:
            self._successor.kill()
            self._successor.wait()
            os.close(self._source)

    def finish(self) -> None:
        os.write(self._wake, b".")
        self.join()
        for descriptor in (self._wake, self._woken, self._holder):
            os.close(descriptor)
        if self._is_open:  # background processes still write here
            os.close(self._source)
