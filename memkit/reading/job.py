"""Folds the logs of one job into its distinct failures, the first real one first."""

from collections import Counter
from collections.abc import Callable, Iterable

from attrs import define, evolve

from memkit.model import Failure, Origin
from memkit.plugins._registry import warn
from memkit.reading.incidents import Incident, incidents
from memkit.reading.sightings import Sighting, known_formats, sightings

# Keeps memory flat on a log in which every failure differs.
MOST_FINDINGS = 1000


@define
class Finding:
    failure: Failure
    origin: Origin
    backends: tuple[str, ...]
    """Those whose formats read it."""
    time: str | None
    doubt: int
    """0 for a failure, 1 for a symptom of one, 2 for an attempt that may have been retried."""


class Job:
    def __init__(self, cause_of: Callable[[Failure], object] = lambda failure: None) -> None:
        self._cause_of = cause_of
        self._findings: dict[object, list[Finding]] = {}
        self._by_location: dict[object, Finding] = {}
        self._ordered: list[Finding] = []
        self._overflowed = False
        self._aftermath: Counter[str] = Counter()
        self._warnings = 0
        self._first_warning: Origin | None = None

    def read(self, chunks: Iterable[str], file: str | None = None) -> "Job":
        for item in incidents(sightings(chunks, known_formats())):
            if isinstance(item, Incident) and not item.survived:
                self._fold(item, file)
            elif isinstance(item, Sighting) and item.format.role == "aftermath":
                self._aftermath[next(iter(item.failure.notes), item.format.name)] += 1
            else:
                line = (item.first if isinstance(item, Incident) else item).line.number
                self._warnings += 1
                self._first_warning = self._first_warning or Origin(file=file, line=line)
        return self

    def _fold(self, incident: Incident, file: str | None) -> None:
        failure, ranked = incident.failure, incident.ranked
        finding = Finding(
            failure,
            Origin(file=file, line=incident.first.line.number, mentions=max(incident.mentions, 1)),
            tuple(dict.fromkeys(sighting.backend for sighting in ranked)),
            incident.first.line.time,
            2 if incident.role == "attempt" else 0 if failure.certain else 1,
        )
        kind = (failure.framework, failure.memory, finding.doubt, self._cause_of(failure))
        request, place = (kind, failure.requested_bytes, failure.tensor), (kind, failure.location)
        same = (known for known in self._findings.get(request, ()) if _same_place(known.failure, failure))
        twin = next(same, None)
        if twin is None and (peer := self._by_location.get(place)) and set(failure.ranks) - set(peer.failure.ranks):
            twin = peer  # another rank on the same line, whose batch happened to differ
        if twin:
            _absorb(twin, finding)
        elif len(self._ordered) < MOST_FINDINGS:
            self._ordered.append(finding)
            self._findings.setdefault(request, []).append(finding)
            if failure.location and failure.ranks:
                self._by_location.setdefault(place, finding)
        elif not self._overflowed:
            self._overflowed = True
            warn(f"More than {MOST_FINDINGS} distinct failures: those from {finding.origin} on are not reported.")

    def findings(self) -> list[Finding]:
        """Surest first; then by the clock across files, and by position within one."""
        # A file's first failure dates the file, so that a line without a time keeps its place.
        clocks: dict[str | None, str | None] = {}
        for finding in sorted(self._ordered, key=lambda finding: (finding.doubt, finding.origin.line)):
            clocks.setdefault(finding.origin.file, finding.time)
        dated = all(clocks.values())
        files = dict.fromkeys(finding.origin.file for finding in self._ordered)
        order = {file: (clocks[file] if dated else "", index) for index, file in enumerate(files)}
        found = sorted(self._ordered, key=lambda one: (one.doubt, order[one.origin.file], one.origin.line))
        # Beside a real failure, a lone attempt is one that a retry satisfied.
        return [finding for finding in found if finding.doubt < 2 or found[0].doubt == 2]

    def warnings(self) -> str | None:
        """A sentence on the memory warnings that the job lived through."""
        if not self._warnings:
            return None
        count = "1 memory warning" if self._warnings == 1 else f"{self._warnings} memory warnings"
        return f"The job survived {count} (first at {self._first_warning})."

    def context(self) -> list[str]:
        """Sentences that set the first failure apart from the rest of the log."""
        sentences = [warnings] if (warnings := self.warnings()) else []
        if self._aftermath:
            listed = ", ".join(f"{name} ({count}×)" for name, count in self._aftermath.items())
            sentences.append(f"Also in the log, and usually the result of such a failure, not its cause: {listed}.")
        return sentences


def _same_place(known: Failure, failure: Failure) -> bool:
    return None in (known.location, failure.location) or known.location == failure.location


def _absorb(known: Finding, repeat: Finding) -> None:
    ranks = tuple(sorted({*known.failure.ranks, *repeat.failure.ranks}))
    mentions = known.origin.mentions + repeat.origin.mentions
    location = known.failure.location or repeat.failure.location
    if known.time and repeat.time and repeat.time < known.time and repeat.origin.file != known.origin.file:
        known.failure, known.origin, known.time = repeat.failure, repeat.origin, repeat.time
    known.failure = evolve(known.failure, ranks=ranks, location=known.failure.location or location)
    known.origin = evolve(known.origin, mentions=mentions)
