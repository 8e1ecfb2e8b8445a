"""An estimate as the page that ``watch`` writes."""

from attrs import frozen

from memkit.model import Estimate, format_size
from memkit.render.report import Report


@frozen(kw_only=True)
class _Page(Report):
    estimate: Estimate

    @property
    def verdict(self) -> str:
        return self.estimate.summary

    @property
    def summary(self) -> str:
        estimate = self.estimate
        sentences = [estimate.summary] if self.diagnosis else []  # the diagnosis takes the heading
        if estimate.allocated_bytes is not None:
            sentences.append(f"Tensors peak at {format_size(estimate.allocated_bytes)}, in {estimate.where}.")
            sentences.append(f"The smallest card that would do: {estimate.smallest_gpu or 'none that memkit knows'}.")
        return " ".join([*sentences, *estimate.notes])


def to_html(estimate: Estimate) -> str:
    return _Page(estimate=estimate, holders=estimate.holders, diagnosis=estimate.diagnosis).to_html()
