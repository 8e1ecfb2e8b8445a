"""Joins the several messages that one failure prints."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import attrs

from memkit.model import Allocator, Device, Failure, Tensor
from memkit.reading.sightings import Sighting

T = TypeVar("T", Failure, Tensor, Device, Allocator)

# Whose facts win where two messages differ.
_AUTHORITY = {"error": 2, "detail": 1, "attempt": 0}
# The failures that may be printing at one time without a prefix to tell them apart: one for each card.
_INTERLEAVED = 16
# Allocators round a request up to 256 or 512 bytes, and messages round it to three digits.
_ROUNDING_BYTES = 512
_ROUNDING = 0.01


class Incident:
    """The messages of one failure."""

    def __init__(self, sighting: Sighting) -> None:
        self.first = self.last = sighting
        self.mentions = self._last_mention = 0
        self.explained_away = False
        self._by_format: dict[str, Sighting] = {}
        self._failure: Failure | None = None
        self.add(sighting)

    def add(self, sighting: Sighting) -> None:
        self.last = sighting
        if sighting.format.role == "error" and sighting.line.number != self._last_mention:
            self.mentions, self._last_mention = self.mentions + 1, sighting.line.number
        known = self._by_format.get(sighting.format.name)
        if known is None:
            self._by_format[sighting.format.name], self._failure = sighting, None
        elif known.failure != sighting.failure or (sighting.frame and not known.frame):
            fuller = filled(known.failure, attrs.evolve(sighting.failure, notes=()))
            self._by_format[sighting.format.name] = known._replace(failure=fuller, frame=known.frame or sighting.frame)
            self._failure = None

    @property
    def ranked(self) -> list[Sighting]:
        return sorted(self._by_format.values(), key=_weight, reverse=True)

    @property
    def role(self) -> str:
        return max((sighting.format.role for sighting in self._by_format.values()), key=_AUTHORITY.__getitem__)

    @property
    def survived(self) -> bool:
        return self.role == "attempt" and self.last.survived

    @property
    def failure(self) -> Failure:
        if self._failure is None:
            ranked = self.ranked
            failure = ranked[0].failure
            for sighting in ranked[1:]:
                # The driver's figure is the pool trying to grow, not what the error's tensor needed.
                growth = sighting.format.role == "attempt" and failure.tensor is not None
                other = attrs.evolve(sighting.failure, requested_bytes=None) if growth else sighting.failure
                failure = filled(failure, other)
            location = failure.location or next((sighting.frame for sighting in ranked if sighting.frame), None)
            ranks = {sighting.line.rank for sighting in ranked if sighting.line.rank is not None}
            self._failure = attrs.evolve(failure, location=location, ranks=failure.ranks or tuple(sorted(ranks)))
        return self._failure

    def lacks(self, format_name: str) -> bool:
        return format_name not in self._by_format

    def reaches(self, sighting: Sighting) -> bool:
        writers = {self.last.line.writer, sighting.line.writer} - {None}
        return len(writers) < 2 and sighting.line.number - self.last.line.number <= self.last.format.reach

    def accepts(self, sighting: Sighting) -> bool:
        ours, theirs, roles = self.failure, sighting.failure, (self.role, sighting.format.role)
        if not self.reaches(sighting) or self.survived or _differ(ours.memory, theirs.memory):
            return False
        if ours.device and theirs.device and _differ(ours.device.index, theirs.device.index):
            return False
        if "attempt" in roles or roles == ("detail", "error"):
            return True
        if roles == ("error", "error") and ours.certain and theirs.certain:
            if ours.outside_allocator != theirs.outside_allocator:
                return False
            if ours.tensor and theirs.tensor and _differ(ours.tensor.shape, theirs.tensor.shape):
                return False
        sizes = ours.requested_bytes, theirs.requested_bytes
        return sizes[0] is None or sizes[1] is None or _same_size(sizes[0], sizes[1])


def _weight(sighting: Sighting) -> tuple[bool, int, int]:
    failure = sighting.failure
    facts = (failure.requested_bytes, failure.tensor, failure.allocator, failure.operation)
    return failure.certain, _AUTHORITY[sighting.format.role], sum(fact is not None for fact in facts)


def _differ(ours: object, theirs: object) -> bool:
    return ours is not None and theirs is not None and ours != theirs


def _same_size(ours: int, theirs: int) -> bool:
    return math.isclose(min(ours, 1 << 100), min(theirs, 1 << 100), rel_tol=_ROUNDING, abs_tol=_ROUNDING_BYTES)


def filled(value: T, other: T) -> T:
    """The value, with what it does not know taken from another."""
    changes: dict[str, Any] = {}
    for field in attrs.fields(type(value)):
        ours: Any = getattr(value, field.name)
        theirs: Any = getattr(other, field.name)
        if theirs is None or ours == theirs:
            continue
        if field.name in ("settings", "notes"):
            changes[field.name] = tuple(dict.fromkeys((*ours, *theirs)))
        elif ours is None or (ours == () and field.name != "shape"):
            changes[field.name] = theirs
        elif isinstance(ours, Tensor | Device | Allocator):
            changes[field.name] = filled(ours, theirs)  # type: ignore[type-var]
    return attrs.evolve(value, **changes) if changes else value


def incidents(sightings: Iterable[Sighting]) -> Iterator[Incident | Sighting]:
    """The incidents in order. Warnings and aftermath belong to none, and pass through."""
    open_: deque[Incident] = deque()
    lookalike: Sighting | None = None
    for sighting in sightings:
        if sighting.format.role == "lookalike":
            lookalike = sighting
            for incident in open_:
                incident.explained_away |= incident.reaches(sighting) and _is_explained(incident.failure, sighting)
        elif sighting.format.role not in _AUTHORITY:
            yield sighting
        elif home := _home(open_, sighting):
            home.add(sighting)
        else:
            open_.append(incident := Incident(sighting))
            if lookalike and sighting.line.number - lookalike.line.number <= lookalike.format.reach:
                incident.explained_away = _is_explained(sighting.failure, lookalike)
            if len(open_) > _INTERLEAVED:
                yield from _unless_explained(open_.popleft())
    for incident in open_:
        yield from _unless_explained(incident)


def _home(open_: deque[Incident], sighting: Sighting) -> Incident | None:
    """The latest incident that fits, except that dumps printed side by side are dealt out in order."""
    if sighting.format.role == "detail" and sighting.failure.memory is None:
        for incident in open_:
            if incident.role == "detail" and incident.lacks(sighting.format.name) and incident.accepts(sighting):
                return incident
    return next((incident for incident in reversed(open_) if incident.accepts(sighting)), None)


def _is_explained(failure: Failure, lookalike: Sighting) -> bool:
    """Whether another error accounts for a symptom. Nothing explains away an allocator's own report."""
    return failure.memory == lookalike.failure.memory and (failure.outside_allocator or not failure.certain)


def _unless_explained(incident: Incident) -> Iterator[Incident]:
    failure = incident.failure
    if not incident.explained_away or (failure.certain and not failure.outside_allocator):
        yield incident
