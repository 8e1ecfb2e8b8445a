"""Cuts a text of any size into the few blocks that are worth cleaning."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

# Small enough to stay in the processor's cache, and larger than the margins.
BLOCK = 1 << 16
# Room for a deep traceback before a message, and for the message's own tail.
BEFORE = 24_000
AFTER = 6_000
# Paste damage can break a keyword, so a text of up to this size is read whether or not it holds one.
READ_WHOLE = 1 << 18

PAUSE = ""
"""A chunk that asks for the lines so far to be read now, since no more may come for a while."""


class Block(NamedTuple):
    before: str
    body: str
    after: str
    first_line: int


class Keywords:
    """Literals to look for. The search is only built for a text that is too long to be read whole."""

    def __init__(self, exact: Iterable[str], in_any_case: Sequence[str]) -> None:
        self._exact, self._in_any_case = set(exact), in_any_case

    @cached_property
    def _search(self) -> Any:
        import hyperscan

        once = hyperscan.HS_FLAG_SINGLEMATCH
        flags = dict.fromkeys(self._exact, once) | dict.fromkeys(self._in_any_case, once | hyperscan.HS_FLAG_CASELESS)
        search = hyperscan.Database()
        search.compile(expressions=list(map(_encoded, flags)), flags=list(flags.values()), literal=True)
        return search

    def are_in(self, data: bytes) -> bool:
        found: list[object] = []
        self._search.scan(data, match_event_handler=lambda *match: found.append(match))
        return bool(found)


def text_chunks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def blocks(chunks: Iterable[str], keywords: Keywords) -> Iterator[Block]:
    """All of a short text. Of a long one, the end, and the blocks in or next to which a keyword stands."""
    chunks = iter(chunks)
    opening = _opening(chunks)
    is_short = sum(map(len, opening)) <= READ_WHOLE
    previous = current = ""
    line, offset = 1, 0
    for following in chain(_aligned(chain(opening, chunks)), [PAUSE]):
        if current:
            data = _encoded(current)
            is_always_read = (is_short and offset < READ_WHOLE) or len(following) < BEFORE
            if is_always_read or keywords.are_in(data) or keywords.are_in(_seam(current, following)):
                before = previous[_boundary(previous, len(previous) - BEFORE) :]
                yield Block(before, current, following[: _boundary(following, AFTER)], line)
            # Faster than count, which compares one byte at a time.
            line += len(data) - len(data.replace(b"\n", b""))
            offset += len(current)
            previous = current if len(current) > BEFORE else previous[-BLOCK:] + current
        current = following


def _opening(chunks: Iterator[str]) -> list[str]:
    """Enough chunks to tell a long text from a short one, or those before a pause."""
    taken, length = [], 0
    for chunk in chunks:
        taken.append(chunk)
        length += len(chunk)
        if chunk == PAUSE or length > READ_WHOLE:
            break
    return taken


def _encoded(text: str) -> bytes:
    return text.encode(errors="ignore")  # a lone surrogate has no encoding


def _seam(current: str, following: str) -> bytes:
    """A message may begin in one block and have its keyword in the next."""
    return _encoded(current[-100:] + following[:500])


def _aligned(chunks: Iterable[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        held += chunk
        if chunk == PAUSE:
            cut = held.rfind("\n") + 1
            yield from (held[:cut], PAUSE)
            held = held[cut:]
        elif len(held) >= BLOCK:
            cut = _boundary(held, len(held) - 1)
            yield held[:cut]
            held = held[cut:]
    yield held


def _boundary(text: str, position: int) -> int:
    """The best place to cut at or shortly before a position: the end of a line, or else of a word."""
    if not 0 < position < len(text):
        return 0 if position <= 0 else len(text)
    for separator in "\n\r ":
        if (found := text.rfind(separator, max(position - AFTER // 2, 0), position + 1)) >= 0:
            return found + 1
    return position
