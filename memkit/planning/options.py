"""The plan for a command that does not fit: tries its candidates within a budget of runs, and words those that do."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from memkit.estimation.agent import Outcome
from memkit.estimation.gpus import KNOWN
from memkit.invocation.changes import Change
from memkit.invocation.settings import Invocation
from memkit.model import Diagnosis, format_size
from memkit.planning import candidates
from memkit.planning.candidates import KINDS, Batch, Candidate
from memkit.planning.planner import MOST_OPTIONS, Planner, note_peak
from memkit.planning.sizes import SizeSearch
from memkit.plugins import equal_pieces
from memkit.simulator.cards import MAX_CARDS

_MOST_RUNS, _MOST_RUNS_FOR_A_BATCH = 12, 4
_MOST_BATCH_SETTINGS = 3
# A piece that keeps the batch whole is worth having down to this part of the largest.
_WORTH_KEEPING = 0.88
_ALWAYS_TRIED = ("smaller_batch", "split_batch", "spill")
_NO_BATCH = "memkit found no setting for the batch. To search any number in the command, write {} in its place."


class _Wording(NamedTuple):
    title: str
    difference: str | None


class OptionPlanner(Planner):
    _invocation = Invocation()

    def _search(self) -> None:
        self._estimate = self._trials.estimate(self._job)
        if not (diagnosis := self._estimate.diagnosis):
            return
        self._invocation = self._trials.outcomes[0].invocation or Invocation()
        switches = list(candidates.switches(self._invocation, diagnosis))
        likely = list(candidates.batches(self._invocation, diagnosis))[:_MOST_BATCH_SETTINGS]
        batch = next((one for one in likely if one.rows == 1 or self._try_batches(one, diagnosis, Candidate(()))), None)
        if not likely:
            self._notes.append(_NO_BATCH)
        recovery = [] if "--recover" in self._job.command else [Candidate(("recover",))]
        for candidate in sorted(switches + recovery, key=lambda candidate: candidate.rank):
            self._try(candidate)
        if not self._options and switches:
            self._try_together(switches, recovery, batch, diagnosis)
        any(map(self._try, candidates.on_more_cards(self._job.command, MAX_CARDS)))
        if not self._options:
            self._explain_impasse(diagnosis)
        for remedy in diagnosis.remedies[:1]:
            if remedy.id not in (*_ALWAYS_TRIED, *(kind for switch in switches for kind in switch.kinds)):
                self._notes.append(f"Not tried, since it takes a change to the code: {remedy.text}")

    @property
    def _runs_left(self) -> int:
        return _MOST_RUNS - len(self._trials.outcomes)

    def _attempt(self, candidate: Candidate, title: str) -> Outcome:
        return self._run(title, candidate.applied_to(self._job.command, self._invocation), ranks=candidate.ranks)

    def _try(self, candidate: Candidate) -> bool:
        if self._runs_left < 1 or sum(rank < candidate.rank for rank, _ in self._options) >= MOST_OPTIONS:
            return False
        wordings = [_Wording(*KINDS[kind]) for kind in candidate.kinds]
        if candidate.ranks:
            wordings = [wordings[0]._replace(title=f"{candidate.ranks} cards")]
        outcome = self._attempt(candidate, _title(wordings))
        if outcome.whole_peak:
            self._accept(candidate, outcome, wordings)
        else:
            self._notes.append(f"{_title(wordings)}: {_why_not(outcome)}")
        return outcome.whole_peak is not None

    def _try_together(
        self, switches: list[Candidate], recovery: list[Candidate], batch: Batch | None, diagnosis: Diagnosis
    ) -> None:
        """Where nothing is enough by itself."""
        everything = reduce(Candidate.with_also, switches)
        if batch and batch.rows > 1:
            self._try_batches(batch, diagnosis, everything)
        elif len(switches) > 1:
            self._try(everything)
        if not self._options and recovery:
            self._try(everything.with_also(recovery[0]))

    def _try_batches(self, batch: Batch, diagnosis: Diagnosis, beside: Candidate) -> bool:
        """False if the job does not go by this setting, or the batch is not what fills the card."""
        failed, *later = self._trials.outcomes
        search = SizeSearch(self._room(failed.peak))
        search.note_run(batch.rows, fits=False)
        if not beside.kinds and (whole := next(filter(None, (one.whole_peak for one in later)), None)):
            note_peak(search, batch.rows, whole)
        best, outcome, must_divide = None, failed, False
        most = 1 if beside.kinds else search.next_value()
        for _ in range(min(_MOST_RUNS_FOR_A_BATCH, self._runs_left)):
            if most is None or (shape := _shape(batch, most, must_divide))[0] <= search.best:
                break
            candidate = beside.with_also(batch.candidate(*shape))
            outcome = self._attempt(candidate, f"a batch of {shape[0]}")
            search.note_run(shape[0], fits=outcome.whole_peak is not None)
            if peak := outcome.whole_peak:
                best = candidate, outcome, shape
                note_peak(search, shape[0], peak)
            elif _is_same_failure(outcome, failed):
                self._notes.append(f"With {shape[0]} for {batch.name}, the job fails in the same way as before.")
                return False
            elif not (outcome.ran_out or outcome.has_crashed):
                break
            must_divide |= outcome.has_crashed  # many programs assert it, for a batch that they make up of pieces
            most = search.next_value()
        others = [_Wording(*KINDS[kind]) for kind in beside.kinds]
        if not best:
            self._notes.append(
                f"{_title([*others, _Wording(f'A batch of {search.too_large}', None)])}: {_why_not(outcome)}"
            )
            return True
        candidate, outcome, shape = best
        wording = _describe_batch(batch, *shape, diagnosis, trains=outcome.steps > 0)
        self._accept(
            candidate if wording.difference else candidate._replace(kinds=(*beside.kinds, "pieces")),
            outcome,
            [*others, wording],
        )
        return True

    def _accept(self, candidate: Candidate, outcome: Outcome, wordings: Sequence[_Wording]) -> None:
        assert outcome.peak is not None
        differences = [wording.difference for wording in wordings if wording.difference]
        sentences = [
            f"{_title(wordings)}, {format_size(outcome.peak.needed_bytes)}.",
            *(differences or ["The same result."]),
        ]
        if outcome.spilled_bytes:
            sentences.append(f"Up to {format_size(outcome.spilled_bytes)} moves to RAM and back in each step.")
        elif outcome.was_recovered:
            sentences.append("Steps that do not fit run in pieces.")
        if "checkpointing" in candidate.kinds:
            sentences.append("Each forward pass runs twice.")
        change = candidate.applied_to(self._job.command, self._invocation)
        self._offer(
            candidate.rank,
            change,
            outcome.peak,
            " ".join(sentences),
            same_result=not differences,
            arguments=candidate.arguments,
        )

    def _explain_impasse(self, diagnosis: Diagnosis) -> None:
        larger = next((gpu for gpu in KNOWN if gpu.name == self._estimate.smallest_gpu), None)
        if larger and self._runs_left and self._run(larger.name, Change(tuple(self._job.command)), larger).whole_peak:
            self._notes.insert(0, f"Another card: as it stands, the job ran on a pretend {larger.name}.")
        self._notes.insert(0, diagnosis.summary)


def _shape(batch: Batch, most: int, must_divide: bool) -> tuple[int, int]:
    """The rows in a piece, and the pieces in an update."""
    most = _largest_divisor(batch.total, most) if must_divide else most
    rows, pieces = equal_pieces(batch.total, most)
    return (
        (rows, pieces) if batch.pieces and rows >= most * _WORTH_KEEPING else (most, max(round(batch.total / most), 1))
    )


def _largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(most, 0, -1) if number % divisor == 0)


def _is_same_failure(*outcomes: Outcome) -> bool:
    marks = [
        (one.diagnosis.failure.requested_bytes, one.peak.allocated_bytes)
        for one in outcomes
        if one.diagnosis and one.peak
    ]
    return len(marks) == len(outcomes) and len(set(marks)) == 1


def _why_not(outcome: Outcome) -> str:
    return "it runs out too." if outcome.ran_out else f"cannot tell. {outcome.doubt}"


def _title(wordings: Sequence[_Wording]) -> str:
    first, *others = (wording.title for wording in wordings)
    return " and ".join([first, *(title[0].lower() + title[1:] for title in others)])


def _describe_batch(batch: Batch, rows: int, pieces: int, diagnosis: Diagnosis, *, trains: bool) -> _Wording:
    # A library offers to split a step only where its rows are known to be treated apart.
    splits = [one for one in diagnosis.remedies if one.id == "split_batch" and "exact=False" not in (one.code or "")]
    keeps_rows_apart, title = bool(splits and batch.arguments), f"A batch of {rows}"
    if not trains or (batch.setting and batch.setting.is_for_evaluation):
        return _Wording(title, None if keeps_rows_apart else "The results differ only if rows affect each other.")
    if not batch.pieces:
        return _Wording(
            title, "The number of updates differs, and so does whatever is taken over a batch, as by BatchNorm."
        )
    title = f"{pieces} batches of {rows} to an update"
    if rows * pieces == batch.total:
        caveat = f"An update still has {batch.total} rows, but BatchNorm or a loss that compares rows would differ."
        return _Wording(title, None if keeps_rows_apart else caveat)
    even = _largest_divisor(batch.total, rows)
    keeping = f"{batch.total // even} batches of {even}"
    return _Wording(title, f"An update has {rows * pieces} rows in place of {batch.total}, which {keeping} would keep.")
