"""Runs a job on as many pretend cards as it takes to give a verdict with its whole need."""

from attrs import evolve

from memkit.estimation.agent import Outcome
from memkit.estimation.gpus import KNOWN, LARGEST_MIB, Gpu, smallest_for
from memkit.estimation.trial import Interrupted, Job, run_on
from memkit.model import Estimate, format_size
from memkit.model._sizes import MIB

_NEAR_MISS = "It ran out, but by less than the CUDA context is presumed to cost, so a real card may just hold it."
_RECOVERED = "The job ran out of memory, caught the error and went on."
_FROM_LARGER_CARD = "The job was run again on a card with no limit, where the pool may grow beyond what it needs."
_FROM_SNUG_CARD = "The job was run again on a card that just holds it."
_FROM_SMALLER_CARD = (
    "The pool keeps blocks that it would give up on a smaller card, so the need comes from a run on one."
)
_POOL_IS_SLACK = "The pool is much larger than the tensors, so a smaller card may do: ask for it by name."
# A pool is slack if it has a GiB more than its tensors and this allowance for fragments.
_FRAGMENTS_FACTOR = 1.25
_FRAGMENTS_MIB = 256
_SLACK_MIB = 1024
# With less than this part of its tensors, a job has adapted to the smaller card.
_SAME_JOB_FACTOR = 0.9
# Cards within this factor are sold as the same size.
_ALIKE_IN_SIZE = 1.03
_RECOVERED_BY_MEMKIT = "The card was full, and memkit's recovery kept the job going."
_SMALLEST_BY_TRIAL = "XLA recomputes activations to suit the card, so the smallest card was found by running on it."


class Trials:
    """The runs of one estimate or plan."""

    def __init__(self, card: Gpu) -> None:
        self.card = card
        self.outcomes: list[Outcome] = []

    @property
    def unlimited(self) -> Gpu:
        return self.card._replace(name="a card with no limit", mib=LARGEST_MIB)

    def run(self, job: Job, card: Gpu | None = None) -> Outcome:
        self.outcomes.append(run_on(card or self.card, job))
        return self.outcomes[-1]

    def estimate(self, job: Job) -> Estimate:
        try:
            outcome = self.run(job)
            if outcome.ran_out:
                return self._after_running_out(job, outcome)
            result = self.judged(outcome)
            return result if _has_caught_a_failure(outcome) else self._with_true_need(job, result, outcome)
        except Interrupted as interruption:
            raise Interrupted(self._so_far(interruption.known)) from None

    def judged(self, outcome: Outcome) -> Estimate:
        peak, card = outcome.whole_peak, self.card
        unknown = Estimate(verdict="unknown", gpu=card.name, total_bytes=card.mib * MIB, steps=outcome.steps)
        if peak is None:
            reason = outcome.doubt or "It runs out on a card of any size."
            return evolve(unknown, notes=tuple(dict.fromkeys((reason, *outcome.notes))))
        recovery = [_RECOVERED_BY_MEMKIT] if outcome.was_recovered else [_RECOVERED] if peak.failures else []
        return evolve(
            unknown,
            verdict="fits" if card.has_room_for(peak.needed_bytes) and not peak.failures else "tight",
            allocated_bytes=peak.allocated_bytes,
            reserved_bytes=peak.reserved_bytes,
            needed_bytes=peak.needed_bytes,
            where=peak.where,
            holders=peak.holders,
            moments=peak.moments,
            smallest_gpu=smallest_for(peak.needed_bytes, card),
            notes=(*recovery, *outcome.notes),
        )

    def _so_far(self, running: Outcome) -> Estimate:
        first = self.outcomes[0] if self.outcomes else Outcome()
        if first.peak and not first.ran_out:
            return self.judged(first)
        seen = (
            f"So far the job needs {format_size(running.peak.needed_bytes)}" if running.peak else "It used no GPU yet"
        )
        result = self.judged(evolve(running, doubt=f"The run was interrupted after {running.steps} step(s). {seen}."))
        return evolve(result, verdict="does_not_fit", diagnosis=first.diagnosis) if first.ran_out else result

    def _after_running_out(self, job: Job, failed: Outcome) -> Estimate:
        """A failure shows only how far the job came, so it runs again with room to finish."""
        card, outcome = self.card, self.run(job, self.unlimited)
        whole = self.judged(outcome)
        if outcome.has_crashed:  # so what it asked for in the first run may have been made up
            return evolve(
                whole, notes=(f"It ran out, and with more room it failed too. {whole.notes[0]}", *whole.notes[1:])
            )
        diagnosis = failed.diagnosis
        if diagnosis and whole.holders:  # the estimate's own are those of the whole step, and are named by layer
            diagnosis = evolve(diagnosis, holders=())
        whole = evolve(whole, verdict="does_not_fit", diagnosis=diagnosis)
        if whole.needed_bytes is None:
            return evolve(whole, notes=(f"The whole need is not known. {whole.notes[0]}", *whole.notes[1:]))
        tensors_fit = _tensor_bytes(whole) + card.context_mib * MIB <= whole.total_bytes
        if whole.reserved_bytes is not None and tensors_fit:
            larger = card._replace(name="a slightly larger card", mib=card.mib + card.context_mib)
            if (near := self.judged(self.run(job, larger))).needed_bytes is not None:
                return evolve(near, verdict="tight", notes=(_NEAR_MISS, *near.notes), diagnosis=diagnosis)
        return self._with_true_need(job, evolve(whole, notes=(_FROM_LARGER_CARD, *whole.notes)), outcome)

    def _with_true_need(self, job: Job, result: Estimate, outcome: Outcome) -> Estimate:
        if outcome.peak and outcome.peak.recomputes and result.needed_bytes and not job.is_planning:
            return self._with_smallest_card(job, result)
        return self._without_slack(job, result)

    def _with_smallest_card(self, job: Job, result: Estimate) -> Estimate:
        """A bisection over the cards between one that is known to fail and one that is known to do."""
        enough = next((gpu.mib for gpu in KNOWN if gpu.name == result.smallest_gpu), LARGEST_MIB)
        too_few = self.card.mib if result.verdict == "does_not_fit" else 0
        cards = [gpu for gpu in KNOWN if too_few < gpu.mib < enough and gpu.runs_like(self.card)]
        while cards:
            middle = cards[(len(cards) - 1) // 2]
            if (peak := self.run(job, middle).whole_peak) and not peak.failures:
                notes = tuple(dict.fromkeys((_SMALLEST_BY_TRIAL, *result.notes)))
                result = evolve(result, smallest_gpu=middle.name, notes=notes)
                cards = [gpu for gpu in cards if gpu.mib < middle.mib]
            else:
                cards = [gpu for gpu in cards if gpu.mib > middle.mib * _ALIKE_IN_SIZE]
        return result

    def _without_slack(self, job: Job, result: Estimate) -> Estimate:
        """A pool gives up its spare blocks only when the card is full, so tensors of many sizes can fill any card."""
        card = self.card
        snug_mib = int(_tensor_bytes(result) * _FRAGMENTS_FACTOR) // MIB + _FRAGMENTS_MIB + card.context_mib
        if result.reserved_bytes is None or (result.needed_bytes or 0) < (snug_mib + _SLACK_MIB) * MIB:
            return result
        has_failed = result.verdict == "does_not_fit"
        if has_failed:
            snug_mib = max(snug_mib, card.mib + _SLACK_MIB)
        outcome = self.run(job, card._replace(name="a smaller card", mib=snug_mib))
        snug = self.judged(outcome)
        has_adapted = _tensor_bytes(snug) < _SAME_JOB_FACTOR * _tensor_bytes(result) or _has_caught_a_failure(outcome)
        if snug.needed_bytes is None or has_adapted:
            return evolve(result, notes=(_POOL_IS_SLACK, *result.notes))
        if has_failed:
            return evolve(
                snug, verdict=result.verdict, diagnosis=result.diagnosis, notes=(_FROM_SNUG_CARD, *snug.notes)
            )
        return evolve(
            result,
            verdict=snug.verdict,
            needed_bytes=snug.needed_bytes,
            smallest_gpu=snug.smallest_gpu,
            notes=(_FROM_SMALLER_CARD, *result.notes),
        )


def _has_caught_a_failure(outcome: Outcome) -> bool:
    return outcome.was_recovered or bool(outcome.peak and outcome.peak.failures)


def _tensor_bytes(result: Estimate) -> int:
    """Unlike ``allocated_bytes``, this covers the whole run."""
    return sum(holder.bytes for holder in result.holders)
