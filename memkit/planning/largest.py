"""The plan for a command with ``{}`` in it: the largest value that fits."""

from attrs import evolve

from memkit._shipped import Peak
from memkit.invocation.changes import Change
from memkit.model import Plan, format_size
from memkit.planning.planner import Planner, note_peak
from memkit.planning.sizes import SizeSearch

PLACEHOLDER = "{}"
_MOST_RUNS = 6
# Only a run that finishes shows its need, so this many of the first may have a card with no limit.
_MOST_UNLIMITED_RUNS = 3
# It will do for a batch, a length and a resolution alike. A job that fails on it is tried once with the second.
_FIRST_VALUES = (32, 256)


class LargestPlanner(Planner):
    _largest: int | None = None

    def _search(self) -> None:
        search, peaks = SizeSearch(self._room(None)), list[int]()
        value: int | None = _FIRST_VALUES[0]
        while value and (runs := len(self._trials.outcomes)) < _MOST_RUNS:
            is_unlimited = search.is_far_from_known(value) and runs < _MOST_UNLIMITED_RUNS
            change = Change(tuple(word.replace(PLACEHOLDER, str(value)) for word in self._job.command))
            outcome = self._run(f"{value} for {PLACEHOLDER}", change, self._trials.unlimited if is_unlimited else None)
            if not is_unlimited and outcome.peak:
                search.room = self._room(outcome.peak)
            if peak := outcome.whole_peak:
                peaks.append(peak.allocated_bytes)
                note_peak(search, value, peak)
                if not is_unlimited or self._card.has_room_for(peak.needed_bytes):
                    search.note_run(value, fits=True)
                    self._estimate = self._trials.judged(outcome)
                    self._accept(value, change, peak)
            elif outcome.ran_out:
                search.note_run(value, fits=False)
                if not self._largest:
                    self._estimate = evolve(
                        self._estimate, verdict="does_not_fit", diagnosis=outcome.diagnosis, notes=()
                    )
            else:
                self._notes.append(f"With {value} for {PLACEHOLDER}: {outcome.doubt}")
                if not peaks:
                    value = _FIRST_VALUES[1] if value == _FIRST_VALUES[0] else None
                    continue
                search.note_run(value, fits=False)
            if len(peaks) >= _MOST_UNLIMITED_RUNS and len(set(peaks)) == 1:
                self._give_up(f"The job needs the same with {value} as before, so {PLACEHOLDER} changes nothing.")
                return
            value = search.next_value()
        self._conclude(search, is_settled=value is None)

    def _accept(self, value: int, change: Change, peak: Peak) -> None:
        self._largest, self._options = value, []
        summary = f"With {value}, the job needs {format_size(peak.needed_bytes)}."
        self._offer(0, change, peak, summary, same_result=False, arguments={})

    def _give_up(self, reason: str) -> None:
        self._largest, self._options, self._notes = None, [], [reason]
        self._estimate = evolve(self._estimate, diagnosis=None)

    def _conclude(self, search: SizeSearch, *, is_settled: bool) -> None:
        if self._largest and not is_settled:
            self._notes.append(f"The search ended after {_MOST_RUNS} runs, so a larger value may fit.")
        elif not self._largest and self._estimate.diagnosis:
            self._notes[:0] = [
                f"The job runs out even with {search.too_large} for {PLACEHOLDER}.",
                self._estimate.diagnosis.summary,
            ]

    def _result(self, *, is_complete: bool) -> Plan:
        return evolve(super()._result(is_complete=is_complete), largest=self._largest)
