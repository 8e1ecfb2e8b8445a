"""A command as a child process, whose terminal and output behave as if it had been started directly."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from memkit.processes.relay import Relay
from memkit.processes.signals import Forwarder

_PR_SET_PDEATHSIG = 1


class Child:
    """A running command. Leaving the ``with`` block kills it, and on Linux so does the death of this process.

    :param stands_in: This process is only the command's launcher: the command gets its signals and open files.
        Leave it off inside a user's program.
    :param outlives: Let the command go on if this process is killed.
    :param output: A file descriptor that gets both output streams, in place of this process's own.
    :param options: Passed to ``subprocess.Popen``, such as ``pass_fds``, ``stdin`` or ``cwd``.
    :raises OSError: If the command cannot be started.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        stands_in: bool = False,
        outlives: bool = False,
        output: int | None = None,
        **options: Any,
    ) -> None:
        self._has_ended = False
        self._relay = _relay_to(output)
        self._forwarder = Forwarder(command) if stands_in and sys.platform != "win32" else None
        options |= {"env": environment, "close_fds": not stands_in, "preexec_fn": self._preparation(outlives)}
        options |= self._relay.streams if self._relay else {"stdout": output, "stderr": output}
        try:
            self._process = _start(command, options)
        except OSError:
            self._begin()
            self._finish()
            raise
        self._begin()
        if stands_in and sys.platform == "win32":  # the console sends Ctrl-C to the command too
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.pid = self._process.pid

    def _begin(self) -> None:
        if self._forwarder:
            self._forwarder.listen()
        if self._relay:
            self._relay.start()

    def _preparation(self, outlives: bool) -> Callable[[], None] | None:
        """What the new process does before it becomes the command."""
        if sys.platform == "win32":
            return None
        import ctypes

        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" and not outlives else None

        def prepare() -> None:
            if self._forwarder:
                self._forwarder.restore()
            if prctl:
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be passed on

        return prepare

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        self._finish()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self, seconds: float) -> int | None:
        """The exit status, negative for a signal, or ``None`` if the command still runs."""
        if not self._forwarder:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        elif self._process.poll() is None:
            self._forwarder.forward(self._process, seconds)
        status = self._process.poll()
        if status is not None:
            self._finish()
        return status

    def _finish(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if self._forwarder:
            self._forwarder.close()
        if self._relay:
            self._relay.finish()

    def last_words(self) -> str | None:
        """The end of its standard error, or ``None`` where that went straight to a terminal."""
        return self._relay.tail.decode(errors="replace") if self._relay else None


def _relay_to(output: int | None) -> Relay | None:
    destination = 2 if output is None else output
    if sys.platform == "win32" or os.isatty(destination):
        return None
    # Two streams into one file stay one stream, or their order would change.
    return Relay(destination, takes_stdout=output is not None or os.path.sameopenfile(1, 2))


def _start(command: Sequence[str], options: dict[str, Any]) -> "subprocess.Popen[bytes]":
    """Find and start the program as a shell would."""
    program = shutil.which(command[0], path=options["env"].get("PATH")) or command[0]
    if sys.platform == "win32":  # which would look beside the base interpreter first, outside the virtual environment
        return subprocess.Popen([program, *command[1:]], **options)
    try:
        return subprocess.Popen(command, **options)
    except OSError as error:
        if error.errno != errno.ENOEXEC or not _is_shell_script(program):
            raise
    return subprocess.Popen(["/bin/sh", program, *command[1:]], **options)


def _is_shell_script(path: str) -> bool:
    """For an executable file with no ``#!`` line. The shell would make a mess of Python or of a foreign binary."""
    with open(path, "rb") as file:
        return not path.endswith(".py") and b"\0" not in file.readline(256)
