"""Puts the facts, the cause, the situation and the remedies together."""

import math
from collections.abc import Iterator, Sequence

from attrs import evolve

from memkit.advice import situations
from memkit.advice.audience import pointer_to_estimate
from memkit.advice.phases import what_would_tell, with_presumed_phase
from memkit.advice.plans import OWN_SIZE
from memkit.advice.ranking import ranked
from memkit.advice.shapes import tensor_kind
from memkit.causes.figures import Figures, LiveFacts
from memkit.causes.rules import MatchedCause, judge
from memkit.diagnosis.consulting import ask_for_advice, with_workload
from memkit.model import Device, Diagnosis, Failure, Origin, format_size
from memkit.plugins import Case, Trace
from memkit.reading.frames import frames_around


def explain(
    failure: Failure,
    readers: Sequence[str],
    live_facts: LiveFacts,
    origin: Origin | None = None,
    context: str = "",
    unrecovered: str | None = None,
) -> Diagnosis:
    """``readers`` are the backends whose formats read the failure, and ``context`` is the text around it.

    ``unrecovered`` says why recovery, which was on, did not prevent it.
    """
    figures, causes = Figures(failure, live_facts), judge(failure, live_facts)
    case = with_workload(_case(figures, causes, context))
    case = with_presumed_phase(case)
    case = evolve(case, fitting_batch=situations.fitting_batch(case))
    account = situations.account_of(case, figures)
    case = evolve(case, situation=account.situation if account else None)
    if situations.cannot_fit(case):
        causes = judge(failure, live_facts, ruled_out=("fragmentation",))
        case = evolve(case, cause=causes[0].cause, also=tuple(matched.cause for matched in causes[1:]))
    answers = ask_for_advice(case, readers)
    if unrecovered:
        answers.ruled_out.update(
            ("split_batch", "spill") if case.failure.libraries and case.failure.phase == "train" else ("spill",)
        )
    headline, reasons = _reasons(causes, account.explanation if account else None, bool(figures.missing))
    if live_facts.growth and "leak" not in (case.cause, *case.also):
        reasons.append(str(live_facts.growth))
    evidence = [failure.damage, unrecovered, *_assumptions(failure), *reasons, *failure.notes, *answers.evidence]
    command, remedies = None, ranked(case, figures, answers.offers, answers.ruled_out)
    if case.trace.is_live:
        from memkit.advice.own_terms import OwnTerms  # it would slow the diagnosis of a log

        terms = OwnTerms(case)
        command, remedies = terms.command, tuple(map(terms.put, remedies))
    if remedies and remedies[0].id == "smaller_batch":
        evidence.append(case.workload.caveat)
    evidence += [*live_facts.notes, what_would_tell(case), pointer_to_estimate(case, command)]
    return Diagnosis(
        cause=case.cause,
        situation=case.situation,
        confidence="measured" if causes[0].measured and failure.certain else "presumed",
        summary=_summary(failure, headline),
        evidence=tuple(dict.fromkeys(filter(None, evidence))),
        remedies=remedies,
        holders=live_facts.holders,
        failure=case.failure,
        origin=origin,
    )


def _case(figures: Figures, causes: Sequence[MatchedCause], context: str) -> Case:
    live_frames = figures.live_facts.frames
    frames = live_frames or frames_around(figures.failure.message or "", context)
    return Case(
        failure=figures.failure,
        cause=causes[0].cause,
        also=tuple(matched.cause for matched in causes[1:]),
        tensor_kind=tensor_kind(figures.failure),
        holders=figures.live_facts.holders,
        missing_bytes=figures.missing,
        capacity_bytes=figures.capacity,
        trace=Trace(frames=frames, text=context, is_live=bool(live_frames)),
    )


def _reasons(causes: Sequence[MatchedCause], explanation: str | None, is_short: bool) -> tuple[str, list[str]]:
    """The headline and the evidence. What the memory is leads where the job's size is the whole cause."""
    main, *others = causes
    reason = main.reason if main.measured or main.cause == "unknown" else f"presumably {main.reason}"
    evidence = [*main.evidence, *(f"Also: {matched.reason}." for matched in others)]
    if explanation and main.cause in ("working_set", "oversized_request"):
        if main.measured and main.cause == "working_set" and not is_short:
            return explanation, [_sentence(reason)]  # what is left on paper is beside the point
        return explanation, [_sentence(reason), *evidence] if main.measured else evidence
    if explanation and main.cause in OWN_SIZE:
        evidence.append(_sentence(explanation))
    return reason, evidence


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _summary(failure: Failure, headline: str) -> str:
    places = {"device": str(failure.device or Device()), "host": "the host", "pinned": "the host", "shared": "the host"}
    place = places.get(failure.memory or "", "the job")
    state = "is" if failure.certain else "is probably"
    memory = {"pinned": "pinned memory", "shared": "shared memory"}.get(failure.memory or "", "memory")
    return _sentence(f"{place} {state} out of {memory}: {headline}")


def _assumptions(failure: Failure) -> Iterator[str]:
    tensor = failure.tensor
    if failure.requested_bytes is None and tensor and tensor.shape and tensor.dtype is None:
        yield f"No type is stated: the tensor is {format_size(4 * math.prod(tensor.shape))} if it is float32."
    if not failure.certain:
        yield f'"{failure.message}" usually, but not always, means that memory ran out.'
