"""Address space set aside, so that memkit can load itself and diagnose when the host has none left.

Its pages are never touched, so it takes no RAM.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Loading memkit and diagnosing one exception take about half of this.
_SIZE = 48 << 20
_PIECE = 4 << 20

_pieces: list[mmap.mmap] = []


def _take() -> None:
    """Take as much of the reserve as there is room for."""
    with suppress(OSError, MemoryError):
        while len(_pieces) < _SIZE // _PIECE:
            _pieces.append(mmap.mmap(-1, _PIECE, access=mmap.ACCESS_COPY))


@contextmanager
def lent() -> Iterator[None]:
    """A context, or a decorator, inside which the reserve is free for use."""
    if not _pieces:  # an outer context has it
        yield
        return
    _pieces.clear()
    try:
        yield
    finally:
        _take()


_take()
