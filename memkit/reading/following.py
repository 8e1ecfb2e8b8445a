"""Reads a pipe that may never end, such as the output of ``tail -f``."""

import queue
import threading
import time
from collections.abc import Callable, Iterator

from memkit.reading.blocks import PAUSE

# After this long without input, the text so far is read without waiting for more.
_PAUSE_SECONDS = 0.25
# A failure's traceback, its dump and the other ranks' copies arrive within this much waiting.
_SETTLING_SECONDS = 1.5
_CHUNKS_AHEAD = 16


def until_failure(chunks: Iterator[str], has_failed: Callable[[], bool]) -> Iterator[str]:
    """The chunks as they arrive, up to a little after a failure. Only time spent waiting counts towards that."""
    arrived: queue.Queue[str | Exception | None] = queue.Queue(_CHUNKS_AHEAD)
    threading.Thread(target=_forward, args=(chunks, arrived), daemon=True).start()
    since_pause = since_failure = 0.0
    while since_failure < _SETTLING_SECONDS:
        start = time.monotonic()
        try:
            chunk = arrived.get(timeout=_PAUSE_SECONDS)
        except queue.Empty:
            chunk = PAUSE
        waited = time.monotonic() - start
        if chunk is None:
            return
        if isinstance(chunk, Exception):
            raise chunk
        since_pause += waited
        since_failure += waited if has_failed() else 0
        if chunk != PAUSE and since_pause > _SETTLING_SECONDS:  # a steady trickle never pauses by itself
            yield PAUSE
            since_pause = 0
        yield chunk


def _forward(chunks: Iterator[str], arrived: "queue.Queue[str | Exception | None]") -> None:
    try:
        for chunk in chunks:
            arrived.put(chunk)
    except Exception as error:
        arrived.put(error)
    arrived.put(None)
