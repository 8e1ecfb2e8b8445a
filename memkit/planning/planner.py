"""What both kinds of plan share: runs on the pretend card, and what is made of them."""

import sys

from attrs import evolve

from memkit._shipped import Peak
from memkit.estimation.agent import Outcome
from memkit.estimation.gpus import Gpu
from memkit.estimation.trial import Interrupted, Job
from memkit.estimation.verdicts import Trials
from memkit.invocation.changes import Change
from memkit.model import Estimate, Option, Plan
from memkit.model._commands import masked, masked_text
from memkit.model._diagnosis import breakdown
from memkit.model._sizes import MIB
from memkit.planning.candidates import Arguments
from memkit.planning.sizes import SizeSearch

MOST_OPTIONS = 3
_SHOWN_REMEDIES = 3
_NARROW = (
    "An option that leaves less than 6% and 512 MiB free can still run out on a real card, where cuDNN wants a "
    "workspace. memkit run --recover covers that."
)


def note_peak(search: SizeSearch, value: int, peak: Peak) -> None:
    held = breakdown(peak.holders)
    fixed = sum(held.get(kind, 0) for kind in ("parameters", "gradients", "optimizer"))
    search.note_peak(value, sum(held.values()) or peak.allocated_bytes, fixed)


class Planner:
    def __init__(self, card: Gpu, job: Job) -> None:
        self._card, self._job, self._trials = card, evolve(job, is_planning=True), Trials(card)
        self._estimate = self._trials.judged(Outcome(doubt="No run has shown the job's need."))
        self._options: list[tuple[int, Option]] = []
        self._notes: list[str] = []

    def plan(self) -> Plan:
        try:
            self._search()
        except Interrupted as interruption:
            self._estimate = interruption.known if isinstance(interruption.known, Estimate) else self._estimate
            self._notes.insert(0, "The plan was interrupted, so there may be better options.")
            raise Interrupted(self._result(is_complete=False)) from None
        return self._result(is_complete=True)

    def _search(self) -> None:
        raise NotImplementedError

    def _result(self, *, is_complete: bool) -> Plan:
        options = tuple(option for _, option in sorted(self._options, key=lambda pair: pair[0]))[:MOST_OPTIONS]
        estimate, notes = self._estimate, list(self._notes)
        if diagnosis := estimate.diagnosis:
            estimate = evolve(estimate, diagnosis=evolve(diagnosis, remedies=diagnosis.remedies[:_SHOWN_REMEDIES]))
        plan = Plan(
            verdict="unknown", gpu=self._card.name, options=options, runs=len(self._trials.outcomes), estimate=estimate
        )
        if options:
            is_narrow = any(
                "--recover" not in one.command and not self._card.has_room_for(one.needed_bytes) for one in options
            )
            return evolve(plan, verdict="has_options", notes=(*notes, *[_NARROW] * is_narrow))
        if estimate.verdict in ("fits", "tight") and not estimate.diagnosis and not notes:
            return evolve(plan, verdict="fits", notes=estimate.notes)
        if estimate.diagnosis and is_complete:
            return evolve(plan, verdict="nothing_fits", notes=tuple(notes))
        return evolve(plan, notes=(*notes, *estimate.notes) if estimate.verdict == "unknown" else tuple(notes))

    def _run(self, what: str, change: Change, card: Gpu | None = None, ranks: int | None = None) -> Outcome:
        command = change.command
        if command[0] == "memkit":  # which need not be on the path
            command = (sys.executable, "-m", *command)
        lead, job = f"run {len(self._trials.outcomes) + 1}, {what}", self._job
        trying = evolve(
            job,
            command=command,
            edits=change.edits,
            ranks=ranks or job.ranks,
            on_status=lambda status: job.on_status(f"{lead}: {status}"),
        )
        return self._trials.run(trying, card)

    def _room(self, peak: Peak | None) -> int:
        """What the pool can be, going by a run on the card itself."""
        outside = peak.needed_bytes - (peak.reserved_bytes or peak.allocated_bytes) if peak else 0
        return self._card.mib * MIB - max(outside, self._card.context_mib * MIB)

    def _offer(
        self, rank: int, change: Change, peak: Peak, summary: str, *, same_result: bool, arguments: Arguments
    ) -> None:
        edits = tuple(evolve(edit, text=masked_text(edit.text)) for edit in change.edits)
        option = Option(
            summary=summary,
            command=tuple(masked(change.command)),
            arguments=dict(arguments),
            edit=next(iter(edits), None),
            more_edits=edits[1:],
            needed_bytes=peak.needed_bytes,
            same_result=same_result,
            holders=peak.holders,
        )
        self._options.append((rank, option))
