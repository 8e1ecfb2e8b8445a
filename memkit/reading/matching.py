"""Runs the backends' formats over cleaned text."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from attrs import evolve

from memkit.model import Failure
from memkit.plugins import Excerpt, Format, ReadsMessages, is_library_file
from memkit.plugins._formats import compiled, fields_of, with_fields
from memkit.plugins._registry import capable, expect, guarded
from memkit.reading.blocks import BEFORE, blocks
from memkit.reading.cleaning import Line, Passage, passages

# The longest stretch that one message's details may cover: a list of some sixty processes.
_MESSAGE_SPAN = 4000
_MESSAGE_KEPT = 1000
# Enough for the libraries to find their frames, progress bars and start-up lines in.
_CONTEXT_BEFORE = 16_000
_CONTEXT_AFTER = 3_000
_FRAME = re.compile(r'File\s?"([^"]{1,500})",\s?line\s?(\d{1,7})|(Cell In ?\[\d{1,7}\]), line (\d{1,7})')
# The source lines and the exception's name that stand between the last frame and the message.
_FRAME_GAP = 1200
_PROGRESS = re.compile(r"\b(?:step|epoch|iter(?:ation)?|batch|loss)\W{1,3}\d", re.IGNORECASE)
# One progress line may have been under way when the failure came.
_PROGRESS_LINES_THAT_SHOW_SURVIVAL = 2


class Message(NamedTuple):
    """One message in a text."""

    failure: Failure
    format: Format
    backend: str
    line: Line
    frame: str | None
    """The last of the user's frames in the traceback above it."""
    survived: bool
    context: str
    """The message with the text around it."""


class _Match(NamedTuple):
    start: int
    end: int
    limit: int
    fields: dict[str, str]
    format: Format
    backend: str


def known_formats() -> list[tuple[str, Format]]:
    """Each with the name of its backend."""
    return [(backend.name, form) for backend, reader in capable(ReadsMessages) for form in reader.formats]


def find_messages(chunks: Iterable[str], formats: list[tuple[str, Format]]) -> Iterator[Message]:
    printed = [(name, form) for name, form in formats if form.role != "signature"]
    signatures = [(name, form) for name, form in formats if form.role == "signature"]
    keywords = _fewest(tuple(keyword for _, form in printed for keyword in form.keywords))
    for block in blocks(chunks, keywords):
        found = [message for passage in passages(*block) for message in _Reader(passage, signatures).read(printed)]
        yield from sorted(found, key=lambda message: message.line.number)


@cache
def _fewest(keywords: tuple[str, ...]) -> tuple[str, ...]:
    """Drop keywords that contain another, since fewer make for a faster search."""
    unique = sorted(set(keywords))
    return tuple(word for word in unique if not any(other in word for other in unique if other != word))


class _Reader:
    def __init__(self, passage: Passage, signatures: list[tuple[str, Format]]) -> None:
        self._passage = passage
        self._text = passage.text
        self._squeezed = passage.text.replace(" ", "").replace("\n", "")
        self._signatures = signatures

    def read(self, formats: list[tuple[str, Format]]) -> Iterator[Message]:
        covered = last_error = 0
        for match in sorted(self._matches(formats), key=_precedence):
            if match.start < covered:
                continue
            before = self._text[max(last_error, match.start - BEFORE) : match.start]
            excerpt = Excerpt(fields=match.fields, before=before, text=self._text[match.start : match.limit])
            with guarded(match.backend, f"read its format {match.format.name!r}"):
                if failure := self._failure(match, excerpt):
                    covered = match.end
                    last_error = match.end if match.format.role == "error" else last_error
                    if (line := self._passage.line_at(match.start)).owned:
                        frame = _user_frame(excerpt.traceback) if match.format.role == "error" else None
                        context = before[-_CONTEXT_BEFORE:] + excerpt.text[:_CONTEXT_AFTER]
                        survived = self._survived(match)
                        yield Message(failure, match.format, match.backend, line, frame, survived, context)

    def _matches(self, formats: list[tuple[str, Format]]) -> Iterator[_Match]:
        for backend, form in formats:
            if not any(keyword.replace(" ", "") in self._squeezed for keyword in form.keywords):
                continue
            with guarded(backend, f"match its format {form.name!r}"):
                heads = list(compiled(form.pattern).finditer(self._text))
                for head, following in zip(heads, [*heads[1:], None], strict=False):
                    limit = min(head.end() + _MESSAGE_SPAN, following.start() if following else len(self._text))
                    fields, end = fields_of(head), head.end()
                    for pattern in form.details:
                        if detail := compiled(pattern).search(self._text, head.start(), limit):
                            fields, end = fields_of(detail) | fields, max(end, detail.end())
                    yield _Match(head.start(), end, limit, fields, form, backend)

    def _failure(self, match: _Match, excerpt: Excerpt) -> Failure | None:
        message = self._text[match.start : match.end][:_MESSAGE_KEPT].replace("\n", " ").strip()
        failure: Failure | None = with_fields(match.format.facts, match.fields, message, match.format.name)
        if failure and match.format.refine:
            failure = expect(match.format.refine(failure, excerpt), Failure | None)
        if failure and failure.requested_bytes is None and failure.tensor:
            failure = evolve(failure, requested_bytes=failure.tensor.bytes)
        if failure and failure.framework is None:
            failure = evolve(failure, framework=self._signed_by(match))
        return failure

    @cached_property
    def _marks(self) -> list[tuple[int, str]]:
        found = self._matches(self._signatures)
        return sorted((mark.start, mark.format.facts.framework or mark.backend) for mark in found)

    def _signed_by(self, match: _Match) -> str | None:
        """For wording that several frameworks share: the signature nearest before it, or else after it."""
        index = bisect_left(self._marks, (match.end, ""))
        for position, framework in self._marks[max(index - 1, 0) : index + 1]:
            if match.start - BEFORE <= position <= match.end + _MESSAGE_SPAN:
                return framework
        return None

    def _survived(self, match: _Match) -> bool:
        if match.format.role != "attempt":
            return match.format.role == "warning"
        progress = _PROGRESS.findall(self._text, match.end, match.limit)
        return len(progress) > _PROGRESS_LINES_THAT_SHOW_SURVIVAL


def _precedence(match: _Match) -> tuple[int, int, bool]:
    """Of overlapping matches the first wins, then the longest, then one framework's own over shared wording."""
    return match.start, -match.end, match.format.facts.framework is None


def _user_frame(traceback: str) -> str | None:
    frames = list(_FRAME.finditer(traceback))
    if frames and len(traceback) - frames[-1].end() <= _FRAME_GAP:
        for frame in reversed(frames):
            path = (frame[1] or frame[3]).replace("\n", "")
            if not is_library_file(path):
                return f"{path}:{frame[2] or frame[4]}"
    return None
