"""Brings a child's output to ``sys.stdout`` and ``sys.stderr``, which in a notebook are not the process's own."""

import codecs
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TextIO

# Only a process that has left the child's session can keep a pipe open for longer than a moment.
_LONGEST_WAIT = 5.0


@contextmanager
def passed_on() -> Iterator[tuple[int, int]]:
    """The descriptors for the child's two streams. Standard error is always a pipe, so that an abort can be read."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with ExitStack() as stack:
        if sys.stdout is sys.__stdout__ is not None:  # a progress bar keeps its terminal
            stack.callback(os.close, stdout := os.dup(1))
        else:
            stdout = stack.enter_context(_pipe_to(sys.stdout))
        yield stdout, stack.enter_context(_pipe_to(sys.stderr))


@contextmanager
def _pipe_to(stream: TextIO) -> Iterator[int]:
    source, sink = os.pipe()
    copier = threading.Thread(target=_copy, args=(source, stream), name="memkit-output", daemon=True)
    copier.start()
    try:
        yield sink
    finally:
        os.close(sink)
        copier.join(_LONGEST_WAIT)


def _copy(source: int, stream: TextIO) -> None:
    for text in codecs.iterdecode(iter(partial(os.read, source, 1 << 16), b""), "utf-8", "replace"):
        with suppress(Exception):  # the child must not block because nobody can read its output
            stream.write(text)
            stream.flush()
    os.close(source)
