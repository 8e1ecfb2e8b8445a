"""Cuts a text of any size into the few blocks that are worth cleaning."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from typing import IO, Any, NamedTuple

from memkit.plugins._registry import warn

# Small enough to stay in the processor's cache, and larger than the margins.
BLOCK = 1 << 16
# Room for a deep traceback before a message, and for the message's own tail.
BEFORE = 24_000
AFTER = 6_000
# Paste damage can break a keyword, so this much is read whether or not it holds one.
ALWAYS_READ = 1 << 18
# Beyond 64 keywords a matcher falls back on a search that is ten times slower, so there are several.
_KEYWORDS_PER_MATCHER = 48


class Block(NamedTuple):
    before: str
    body: str
    after: str
    first_line: int


def text_chunks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def stream_chunks(stream: IO[Any], name: str) -> Iterator[str]:
    """The text of an open file, which may be binary and gzipped."""
    import webencodings

    first = stream.read(2)
    if isinstance(first, str):
        yield from chain([first], iter(partial(stream.read, BLOCK), ""))
    elif first == b"\x1f\x8b":
        yield from webencodings.iter_decode(_inflated(_Rewound(first, stream), name), "utf-8")[0]
    else:
        yield from webencodings.iter_decode(chain([first], iter(partial(stream.read, BLOCK), b"")), "utf-8")[0]


class _Rewound:
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, stream: IO[bytes]) -> None:
        self._head, self._stream = head, stream

    def read(self, size: int) -> bytes:
        head, self._head = self._head[:size], self._head[size:]
        return head or self._stream.read(size)


def _inflated(stream: Any, name: str) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=stream) as archive:
            yield from iter(partial(archive.read1, BLOCK), b"")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        warn(f"{name!r} is a cut-off or damaged gzip file ({error}); only the part before the damage was read.")


def blocks(chunks: Iterable[str], keywords: tuple[str, ...]) -> Iterator[Block]:
    """The blocks in or next to which a keyword stands. Line length does not matter."""
    previous, current = "", None
    line, offset = 1, 0
    for following in chain(_aligned(chunks), [""]):
        if current is not None:
            if offset < ALWAYS_READ or _mentions(current, keywords) or _mentions(_seam(current, following), keywords):
                before = previous[_boundary(previous, len(previous) - BEFORE) :]
                yield Block(before, current, following[: _boundary(following, AFTER)], line)
            # Faster than str.count, which compares one character at a time.
            line += len(current) - len(current.replace("\n", ""))
            previous, offset = current, offset + len(current)
        current = following


def _seam(current: str, following: str) -> str:
    """A message may begin in one block and have its keyword in the next."""
    return current[-100:] + following[:500]


def _mentions(text: str, keywords: tuple[str, ...]) -> bool:
    return any(find(text) for find in _matchers(keywords))


@cache
def _matchers(keywords: tuple[str, ...]) -> list[Callable[[str], list[str]]]:
    from ahocorasick_rs import AhoCorasick, MatchKind

    size = _KEYWORDS_PER_MATCHER
    groups = (keywords[start : start + size] for start in range(0, len(keywords), size))
    # Only the leftmost kinds use the vectorised search.
    return [AhoCorasick(group, matchkind=MatchKind.LeftmostFirst).find_matches_as_strings for group in groups]


def _aligned(chunks: Iterable[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        held += chunk
        if len(held) >= BLOCK:
            cut = _boundary(held, len(held) - 1)
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held


def _boundary(text: str, position: int) -> int:
    """The best place to cut at or shortly before a position: the end of a line, or else of a word."""
    if not 0 < position < len(text):
        return 0 if position <= 0 else len(text)
    for separator in "\n\r ":
        if (found := text.rfind(separator, max(position - AFTER // 2, 0), position + 1)) >= 0:
            return found + 1
    return position
