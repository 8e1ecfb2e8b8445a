"""The one ranking: the plan for a case, in the words of the plugins that know the job best."""

from collections.abc import Collection, Sequence

from attrs import evolve

from memkit.advice.audience import fitted
from memkit.advice.catalogue import CATALOGUE
from memkit.advice.plans import planned_ids
from memkit.advice.wording import worded
from memkit.causes.figures import Figures
from memkit.invocation.launch import launch
from memkit.model import Remedy
from memkit.plugins import Case

# What fits on one screen beside the evidence.
_MOST_REMEDIES = 5
# A library's remedies are ready to paste, so more would only bury them.
_MOST_IN_A_LIBRARY = 3


def ranked(case: Case, figures: Figures, offers: Sequence[Remedy], ruled_out: Collection[str]) -> tuple[Remedy, ...]:
    """The plugins' own remedies, then those of the plan. Of two offers with one id, the earlier counts."""
    best: dict[str, Remedy] = {}
    for offer in offers:
        best.setdefault(offer.id, offer)
    if figures.pool.capped_by_memkit:  # lifted in the framework's own way, it would pass the budget
        best.pop("raise_limit", None)
    remedies = {id_: offer for id_, offer in best.items() if id_ not in CATALOGUE}
    for id_ in planned_ids(case, figures):
        neutral = worded(CATALOGUE[id_], case, figures)
        remedies.setdefault(id_, _completed(best[id_], neutral) if id_ in best else neutral)
    possible = [remedy for remedy in remedies.values() if remedy.text and remedy.id not in ruled_out]
    usable = [fit for remedy in possible if (fit := fitted(remedy, case))]
    if launch().is_planning:  # it tries them all, and shows those that fit
        return tuple(usable)
    return tuple(usable[: _MOST_IN_A_LIBRARY if case.failure.libraries else _MOST_REMEDIES])


def _completed(offered: Remedy, neutral: Remedy) -> Remedy:
    """What a plugin leaves empty comes from the catalogue, and with it the case's figures."""
    return evolve(offered, text=offered.text or neutral.text, code=offered.code or neutral.code)
