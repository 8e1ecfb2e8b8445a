"""Puts the facts, the matched and the remedies together."""

import math
from collections.abc import Callable, Iterator, Sequence

from attrs import evolve

from memkit.advice.remedies import STOCK_IDS, plan
from memkit.advice.shapes import tensor_kind
from memkit.causes.figures import Figures
from memkit.causes.live_facts import LiveFacts
from memkit.causes.rules import MatchedCause, judge
from memkit.model import Device, Diagnosis, Failure, Origin, Remedy, format_size
from memkit.plugins import Advice, AppliesLimits, Case, ComputesGradients, OffersRemedies
from memkit.plugins._registry import capable, expect, guarded

# What fits on one screen beside the evidence.
_MOST_REMEDIES = 5
_SET_A_CAP = ("leave_room", "share_device", "share_process")


def explain(failure: Failure, readers: Sequence[str], live_facts: LiveFacts, origin: Origin | None = None) -> Diagnosis:
    """``readers`` are the backends whose formats read the failure."""
    main, *others = judge(failure, live_facts)
    also = tuple(matched.cause for matched in others)
    figures = Figures(failure, live_facts)
    case = Case(
        failure=failure,
        cause=main.cause,
        also=also,
        tensor_kind=tensor_kind(failure),
        holders=live_facts.holders,
        missing_bytes=figures.missing,
    )
    advice = list(_advice(case, readers))
    evidence = [
        *_assumptions(failure),
        *main.evidence,
        *(f"Also: {matched.reason}." for matched in others),
        *([str(live_facts.growth)] if live_facts.growth and "leak" not in (main.cause, *also) else []),
        *failure.notes,
        *(sentence for one in advice for sentence in one.evidence),
        *live_facts.notes,
    ]
    return Diagnosis(
        cause=main.cause,
        confidence="measured" if main.measured and failure.certain else "presumed",
        summary=_summary(failure, main),
        evidence=tuple(dict.fromkeys(evidence)),
        remedies=_ranked(_within_reach(plan(case, figures), failure.framework), advice),
        holders=live_facts.holders,
        failure=failure,
        origin=origin,
    )


def _summary(failure: Failure, matched: MatchedCause) -> str:
    places = {"device": str(failure.device or Device()), "host": "the host", "pinned": "the host", "shared": "the host"}
    place = places.get(failure.memory or "", "the job")
    state = "is" if failure.certain else "is probably"
    memory = {"pinned": "pinned memory", "shared": "shared memory"}.get(failure.memory or "", "memory")
    hedge = "" if matched.measured or matched.cause == "unknown" else "presumably "
    return f"{place[0].upper()}{place[1:]} {state} out of {memory}: {hedge}{matched.reason}."


def _assumptions(failure: Failure) -> Iterator[str]:
    tensor = failure.tensor
    if failure.requested_bytes is None and tensor and tensor.shape and tensor.dtype is None:
        yield f"No type is stated: the tensor is {format_size(4 * math.prod(tensor.shape))} if it is float32."
    if not failure.certain:
        yield f'"{failure.message}" usually, but not always, means that memory ran out.'


def _advice(case: Case, readers: Sequence[str]) -> Iterator[Advice]:
    advisers = {backend.name: adviser for backend, adviser in capable(OffersRemedies)}
    for name in dict.fromkeys([case.failure.framework or "", *readers]):
        if name in advisers:
            with guarded(name, "offer remedies"):
                advice = expect(advisers[name].advise(case), Advice)
                remedies = tuple(expect(remedy, Remedy) for remedy in advice.remedies)
                yield Advice(remedies, tuple(expect(sentence, str) for sentence in advice.evidence))


def _within_reach(remedies: list[Remedy], framework: str | None) -> list[Remedy]:
    """Leave out what memkit cannot do for this framework."""

    def lacks(capability: Callable[..., object]) -> bool:
        return framework not in (None, *(backend.name for backend, _ in capable(capability)))

    if lacks(ComputesGradients):
        remedies = [remedy for remedy in remedies if remedy.id != "split_batch"]
    if lacks(AppliesLimits):
        remedies = [evolve(remedy, code=None) if remedy.id in _SET_A_CAP else remedy for remedy in remedies]
    return remedies


def _ranked(neutral: list[Remedy], advice: list[Advice]) -> tuple[Remedy, ...]:
    offered: dict[str, Remedy] = {}
    for remedy in (remedy for one in advice for remedy in one.remedies):
        offered.setdefault(remedy.id, remedy)
    ranked = {id_: remedy for id_, remedy in offered.items() if id_ not in STOCK_IDS}
    for remedy in neutral:
        own = offered.get(remedy.id, remedy)
        # A backend that leaves the text empty keeps the neutral one, and with it the case's figures.
        ranked.setdefault(remedy.id, evolve(own, text=own.text or remedy.text, code=own.code or remedy.code))
    return tuple(ranked.values())[:_MOST_REMEDIES]
